import msgspec
import pytest

from slurm_miso.model.history import Evidence
from slurm_miso.model.watched import RunEnd
from slurm_miso.policies.routing.evidence import with_run
from tests.unit.policies.routing.kinds import evidence_of, run, runs


@pytest.mark.parametrize(
    ("facts", "counts"),
    [
        pytest.param({}, True, id="it has ended"),
        pytest.param({"end": RunEnd.RUNNING, "seconds": 300}, True, id="it has run for five minutes"),
        pytest.param({"end": RunEnd.RUNNING, "seconds": 299}, False, id="it has only just begun"),
        pytest.param({"end": RunEnd.FAILED}, False, id="it failed"),
        pytest.param({"is_partial": True}, False, id="its start was missed"),
        pytest.param({"samples": 1}, False, id="it was hardly sampled"),
        pytest.param({"peak_mib": 0}, False, id="it never used the GPU"),
        pytest.param({"needs_whole_gpu": None}, False, id="what it used could not be read"),
        pytest.param({"supports_mig": False}, False, id="its card cannot be cut"),
    ],
)
def test_which_runs_count_as_watched(facts, counts):
    assert len(evidence_of([run(1, **facts)]).watched) == counts


def test_a_job_counts_once_in_whatever_order_its_records_come():
    early, last = run(1, end=RunEnd.RUNNING, seconds=400), run(1, peak_mib=3000)
    assert evidence_of([early, last, last]) == evidence_of([last, early]) == evidence_of([last])
    assert len(evidence_of([last, run(2, job_id="1", run=1)]).watched) == 1


@pytest.mark.parametrize("end", [RunEnd.FAILED, RunEnd.OUT_OF_MEMORY])
def test_only_a_failure_on_a_slice_counts_against_the_kind(end):
    assert evidence_of([run(1, end=end)]).outgrown_by == ""
    assert evidence_of([run(1, end=end, profile="1g.5gb", samples=0)]).outgrown_by == "1"


def test_runs_on_slices_do_not_push_out_those_on_whole_gpus():
    watched = evidence_of([*runs(5), *runs(100, first=6, profile="1g.5gb")]).watched
    assert [it.job_id for it in watched if not it.profile] == list("12345") and len(watched) < 20


def test_what_a_ledger_of_version_2_stored_still_opens_and_proves_nothing():
    stored = b'{"runs":[[100.0,1.0,12.5],[200.0,0.1429,13.0]],"peak_mib":2000,"outgrown_by":"7","failed_s":50.0}'
    evidence = msgspec.json.decode(stored, type=Evidence)
    assert (evidence.peak_mib, evidence.outgrown_by, evidence.watched) == (2000, "7", ())
    more = with_run(evidence, run(1, "train --lr 1e-3 --id 0123456789abcdef", limit_s=None))
    assert msgspec.json.decode(msgspec.json.encode(more), type=Evidence) == more
