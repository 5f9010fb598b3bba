"""A job that saved under the previous release goes on under this one, and can be resized again."""

import shutil
from pathlib import Path

import pytest

from tests.corpus.comparison import run

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(600)]
FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.mark.parametrize("adapter", ["torch", "lightning", "trainer"])
def test_a_checkpoint_of_format_1_resumes_exactly(tmp_path, adapter):
    undisturbed = run(tmp_path / "undisturbed", FORMAT_1 / "program.py", adapter)
    private = shutil.copytree(FORMAT_1 / adapter, tmp_path / "resumed/private/7-1")
    if adapter == "trainer":
        (private / "complete").write_text(f"{private / 'checkpoint-8'}\n")
    resumed = run(tmp_path / "resumed", FORMAT_1 / "program.py", adapter, save_at=(3, 10))
    assert (resumed.resumes, resumed.pinned_because) == (1, "")  # batch 3 is behind it
    # Another processor wrote the checkpoint, so the last bits may differ.
    weights = [list(map(float, outcome.result[0].split()[1:])) for outcome in (resumed, undisturbed)]
    assert weights[0] == pytest.approx(weights[1], abs=1e-5)
