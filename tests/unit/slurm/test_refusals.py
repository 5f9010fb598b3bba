"""Which failures of Slurm's commands are refusals, and which are outages that a retry may outlast."""

import pytest

from slurm_miso.errors import EditRefused, MisoError
from slurm_miso.slurm.commands import _noting_refusal


@pytest.mark.parametrize(
    ("message", "is_refusal"),
    [
        ("sbatch failed: sbatch: error: You must give --account. Please contact the helpdesk", True),
        ("sbatch failed: sbatch: error: Bad path; connect to the portal and try again", True),
        ("sbatch failed: sbatch: error: Unable to contact slurm controller (connect failure)", False),
        ("scontrol failed: Socket timed out on send/recv operation for job 5", False),
        ("scontrol failed: Job is no longer pending execution for job 5", False),
        ("scontrol gave no answer in 30 s", False),
        ("sbatch is not on the PATH. Run this where Slurm's commands work.", False),
        ("pyslurm stopped. To see why, try: python -c 'import pyslurm'", False),
    ],
)
def test_only_slurms_own_words_mean_an_outage(message, is_refusal):
    with pytest.raises(MisoError) as raised, _noting_refusal():
        raise MisoError(message)
    assert isinstance(raised.value, EditRefused) == is_refusal
