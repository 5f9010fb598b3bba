"""What is made of the samples, and how the records are kept."""

import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.job_kind import JobKind, Number
from slurm_miso.model.watched import NodeWatch, RunEnd, WatchedRun
from slurm_miso.node.watch.jobs import gpu_position, running_ids
from slurm_miso.node.watch.recorder import Recorder
from slurm_miso.node.watch.tally import Tally
from slurm_miso.nvidia.meters import Reading
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.watched import WatchedRuns

DAY_S = 86400
HOUR = WatchedRun("1", "1", 0, os.getuid(), "train-1", "n", 0.0, 3600.0, "NVIDIA A100-SXM4-40GB", 40960, 3000, 0.0, 720)


@pytest.fixture
def store(tmp_path):
    Spool(tmp_path).create()
    return WatchedRuns(Spool(tmp_path))


def test_use_is_a_mean_over_time_and_memory_is_a_peak():
    tally = Tally(HOUR)
    for at_s, reading in ((1, Reading(9000, 1.0)), (10, Reading(100, 0.0))):
        tally.add(at_s, reading)
    run = tally.record(10, RunEnd.UNKNOWN)
    assert (run.peak_mib, run.use, run.samples) == (9000, 0.1, 2)
    assert [tally.is_due(at_s, 5) for at_s in (12, 12.5, 3)] == [False, True, True]


@pytest.mark.parametrize(
    ("gres", "position"),
    [
        ("gpu:1(IDX:3)", "3"),
        ("nic:1(IDX:0),gpu:a100:1(IDX:12)", "12"),
        ("gpu:2(IDX:0-1)", ""),
        ("gpu:a:1(IDX:0),gpu:b:1(IDX:2)", ""),
        ("gpu:1(IDX:3)\n   Comment=\n     Nodes=n CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:0)", ""),
    ],
)
def test_the_gpu_that_slurm_gave(gres, position):
    assert gpu_position(f"JobId=1 JobName=x\n     Nodes=n CPU_IDs=0-1 Mem=100 GRES={gres}\n") == position


def test_jobs_are_found_by_their_sockets(tmp_path):
    for name in ("n_1_7.4294967291", "n_1_7.0", "n_1_8.0.1", "n_2_9.0", "job00007", "cred_state"):
        (tmp_path / name).touch()
    assert running_ids(tmp_path, "n_1") == {"7", "8"}


def test_a_line_that_was_cut_short_costs_only_itself_and_a_newer_format_is_refused(store, tmp_path):
    store.append(HOUR)
    (day,) = tmp_path.glob("watched/n/*.jsonl")
    day.write_bytes(day.read_bytes() + day.read_bytes()[:50])
    store.append(later := replace(HOUR, raw_id="2", began_s=1.0))
    store.write_latest("n", NodeWatch(0, (replace(later, end=RunEnd.RUNNING),)))
    assert store.read_all() == [HOUR, later]
    assert store.read_all(3601) == []
    day.write_bytes(day.read_bytes().replace(b'"version":1', b'"version":2'))
    with pytest.raises(MisoError, match="from a newer slurm-miso"):
        store.read_all()


def test_long_records_do_not_outgrow_their_owners_copy(store):
    kind = JobKind("k", (Number("x" * 300_000, 1.0),))
    runs = [replace(HOUR, raw_id=str(number), job_kind=kind) for number in range(9)]
    for run in runs:
        store.copy_to_owner(run)
    assert store.read_own(os.getuid()) == runs[-3:]


def test_the_first_format_can_be_read(store, tmp_path):
    (tmp_path / "watched/n").mkdir(parents=True)
    (tmp_path / "watched/n/1970-01-01.jsonl").symlink_to(Path(__file__).parents[3] / "formats/watched-1.jsonl")
    assert store.read_all() == [replace(HOUR, uid=1000)]


def test_records_wait_for_the_spool_and_old_days_are_dropped(tmp_path):
    spool = Spool(tmp_path / "spool")
    recorder = Recorder(Config(str(spool.root), history_s=DAY_S), "n")
    recorder.add(HOUR)
    with pytest.raises(MisoError, match="cannot reach the spool"):
        recorder.write(3600, list)
    spool.root.mkdir()
    spool.create()
    recorder.write(3700, list)
    assert WatchedRuns(spool).read_all() == WatchedRuns(spool).read_own(os.getuid()) == [HOUR]
    recorder.write(3 * DAY_S, list)
    assert WatchedRuns(spool).read_all() == []
