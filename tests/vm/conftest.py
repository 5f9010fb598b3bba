import tempfile
from pathlib import Path

import pytest

from tests.vm.cluster import booted
from tests.vm.machine import SYSTEM_ROOT


@pytest.fixture(scope="module")
def booted_site():
    """The tests of one module are the steps of one story, on one cluster."""
    if not SYSTEM_ROOT.with_name("ready").exists():
        pytest.skip("needs the system that `make test-cluster` builds")
    with tempfile.TemporaryDirectory(dir=SYSTEM_ROOT.parent) as directory, booted(Path(directory)) as cluster:
        yield cluster


@pytest.fixture
def site(booted_site, request):
    if booted_site.has_failed:
        pytest.skip("an earlier step has failed")
    failures = request.session.testsfailed
    yield booted_site
    if request.session.testsfailed > failures:
        booted_site.has_failed = True
        print(booted_site.logs())
