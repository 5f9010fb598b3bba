"""A job that saved under an earlier release goes on under this one, and can be resized again."""

import shutil
from pathlib import Path

import pytest

from tests.corpus.comparison import run

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(600)]


@pytest.mark.core
@pytest.mark.parametrize("adapter", ["torch", "lightning", "trainer"])
@pytest.mark.parametrize("recording", ["format_1", "format_2"])
def test_an_earlier_checkpoint_resumes_exactly(tmp_path, recording, adapter):
    recorded = Path(__file__).parent / recording
    for name in ("undisturbed", "resumed"):
        (tmp_path / name).mkdir()
        shutil.copy(recorded / "program.py", tmp_path / name)
    undisturbed = run(tmp_path / "undisturbed", "program.py", adapter)
    private = shutil.copytree(recorded / adapter, tmp_path / "resumed/private/7-1")
    if adapter == "trainer":
        (private / "complete").write_text(f"{private / 'checkpoint-8'}\n")
    (tmp_path / "resumed/.began").touch()  # so that the seeds can come only from the checkpoint
    resumed = run(tmp_path / "resumed", "program.py", adapter, save_at=(3, 10), SLURM_MISO_HAS_SAVED="1")
    assert (resumed.resumes, resumed.pinned_because) == (1, "")  # batch 3 is behind it
    # Another processor wrote the checkpoint, so the last bits may differ.
    weights = [list(map(float, outcome.result[0].split()[1:])) for outcome in (resumed, undisturbed)]
    assert weights[0] == pytest.approx(weights[1], abs=1e-5)
