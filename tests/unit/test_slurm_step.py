import pytest

from slurm_miso.job._slurm_step import is_in_step


@pytest.mark.parametrize(
    ("step", "expected"), [(None, False), ("-5", False), ("4294967291", False), ("0", True), ("12", True)]
)
def test_only_srun_starts_a_step(step, expected):
    assert is_in_step({"SLURM_STEP_ID": step} if step else {}) == expected
