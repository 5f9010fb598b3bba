"""What shows that a job which exited with 0 was harmed by its slice."""

import pytest

from slurm_miso.model.watched import RunEnd
from slurm_miso.node.routed import signs

COMPLETED, FAILED, OUT_OF_MEMORY = RunEnd.COMPLETED, RunEnd.FAILED, RunEnd.OUT_OF_MEMORY
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py"\nKeyError: 3\n'
TRAINING = "loss 0.3, validation error: 0.1\n" * 100


@pytest.mark.parametrize(
    ("output", "hides_failure", "end"),
    [
        pytest.param(TRAINING, True, COMPLETED, id="ordinary output"),
        pytest.param("retry_on_oom: false\n429 RESOURCE_EXHAUSTED\n", True, COMPLETED, id="a setting, and a quota"),
        pytest.param(f"CUDA out of memory\n{TRAINING}", False, OUT_OF_MEMORY, id="it went on with less"),
        pytest.param("Unable to find a valid cuDNN algorithm", False, OUT_OF_MEMORY, id="cuDNN"),
        pytest.param("they were offloaded to the cpu.", False, OUT_OF_MEMORY, id="Transformers"),
        pytest.param(f"{TRAINING}{TRACEBACK}done\n", True, FAILED, id="the script went on"),
        pytest.param("line 3: 12 Segmentation fault ./md\n", True, FAILED, id="a crash"),
        pytest.param(f"{TRACEBACK}{TRAINING}", True, COMPLETED, id="an error that the program survived"),
        pytest.param(TRACEBACK, False, COMPLETED, id="the exit status is the program's"),
    ],
)
def test_its_output(output, hides_failure, end):
    assert signs.end_by_output([output], hides_failure=hides_failure) is end


@pytest.mark.parametrize(
    ("peak_mib", "hides_failure", "end"),
    [
        pytest.param(2100, True, COMPLETED, id="as its kind"),
        pytest.param(2400, False, COMPLETED, id="more, with room to double"),
        pytest.param(3750, False, OUT_OF_MEMORY, id="a batch that was halved until it fitted"),
        pytest.param(300, True, FAILED, id="it never reached its work"),
        pytest.param(300, False, COMPLETED, id="it had little to do"),
        pytest.param(None, True, COMPLETED, id="it was never sampled"),
    ],
)
def test_its_peak(peak_mib, hides_failure, end):
    assert signs.end_by_peak(peak_mib, proved_mib=2000, slice_mib=4864, hides_failure=hides_failure) is end


@pytest.mark.parametrize(
    ("path", "job_id", "slurm_id", "is_own"),
    [
        ("/w/train.log", "40", "40", True),
        ("/w/logs/40_3.out", "40_3", "44", True),
        ("/w/slurm-44.out", "40_3", "44", True),
        ("/w/task3/log", "40_3", "44", True),
        ("/w/all.log", "40_3", "44", False),
        ("/w/40.out", "40_9", "40", False),
    ],
)
def test_a_log_that_an_array_shares_is_no_sign(path, job_id, slurm_id, is_own):
    assert signs.is_own_log(path, job_id, slurm_id) == is_own
