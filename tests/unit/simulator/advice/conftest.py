import pytest
from msgspec import structs

from slurm_miso.simulator.advice import search
from slurm_miso.simulator.advice.site import Given, site_of
from slurm_miso.simulator.traces.formats import read_history
from slurm_miso.simulator.traces.profiles import miso_curves
from tests.unit.simulator.advice.histories import history


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr(search, "on_all_cores", map)  # starting workers takes longer than these replays


@pytest.fixture
def site(tmp_path):
    def site(gpus, recorded=(), given=(), **shape):
        found = read_history(history(tmp_path / "history", **shape))
        found.records = [structs.replace(job, **dict(recorded)) for job in found.records]
        return site_of(found, Given(gpus, **dict(given)), miso_curves())

    return site
