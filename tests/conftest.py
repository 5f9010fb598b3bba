import shutil
import signal
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from hypothesis import settings

from slurm_miso.sandbox import control
from slurm_miso.sandbox.layout import Shape
from tests.helpers import Cluster
from tests.stage import Stage

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

# `make test &` and nohup ignore these. Children inherit that, but not a handler, and tests send them these signals.
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture
def open_directory():
    """Unlike tmp_path, other users can reach it."""
    directory = Path(tempfile.mkdtemp(prefix="miso-test-", dir="/tmp"))
    directory.chmod(0o1777)
    yield directory
    shutil.rmtree(directory)


@pytest.fixture
def start_cluster(open_directory):
    with ExitStack() as stack:

        def start(**shape):
            # Most tests lay a GPU out with pinned jobs, which must then get just what they ask for.
            shape["settings"] = {"pinned_may_grow": False, **shape.get("settings", {})}
            cluster = Cluster(stack.enter_context(control.running(Shape(**shape))), open_directory)
            stack.callback(show, cluster)
            return cluster

        def show(cluster):
            """pytest prints this if the test has failed."""
            print(cluster.daemon_log()[-6000:], cluster.run("squeue", "-t", "all", check=False).stdout[-2000:])
            for log in sorted(open_directory.glob("slurm-*.out"))[:8]:
                print(f"--- {log.name}\n{log.read_text(errors='replace')[-2500:]}")

        yield start


@pytest.fixture
def cluster(start_cluster):
    return start_cluster()


@pytest.fixture
def stage(tmp_path):
    with closing(Stage(tmp_path)) as stage:
        yield stage
