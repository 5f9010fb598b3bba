import pytest

from slurm_miso.slurm import listings
from slurm_miso.slurm.endings import recent_endings


class Squeue:
    def __init__(self, exit_code):
        self._fields = "7_1", "FAILED", "1000", exit_code, "n1", "gres/gpu:1"

    def run(self, *_):
        return listings.SEPARATOR.join(self._fields) + f"{listings.SEPARATOR}\n"


@pytest.mark.parametrize(
    ("printed", "words"),
    [("768", "exit code 3"), ("3:0", "exit code 3"), ("15", "signal 15"), ("0:15", "signal 15")],
)
def test_each_release_of_slurm_gives_the_same_ending(printed, words):
    assert words in str(recent_endings(Squeue(printed), ["7_1"])["7_1"])
