import pytest

from slurm_miso.slurm.gpu_options import whole_gpu_options


@pytest.mark.parametrize(
    ("line", "is_exclusive"),
    [
        pytest.param("OverSubscribe=OK Contiguous=0", False, id="24.11"),
        pytest.param("OverSubscribe=NO Contiguous=0", True, id="24.11, --exclusive"),
        pytest.param("OverSubscribe=USER Contiguous=0", True, id="24.11, --exclusive=user"),
        pytest.param("OverSubscribe=NO Exclusive=NO Contiguous=0", False, id="26.05"),
        pytest.param("OverSubscribe=NO Exclusive=NODE Contiguous=0", True, id="26.05, --exclusive"),
    ],
)
def test_only_an_exclusive_job_is_taken_for_one(line, is_exclusive):
    assert ("--exclusive" in whole_gpu_options(f"JobId=1\n   {line}\n")) == is_exclusive
