"""Each program is resized at seeded batches. It must end as an undisturbed run does, or be pinned with the reason."""

import os
import random

import pytest

from tests.corpus.comparison import PROGRAMS, run

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(600)]
SEED = os.environ.get("SLURM_MISO_CORPUS_SEED", "0")
# Each program's batches in one epoch, and a batch that it reaches whenever it stops early.
RESIZED = {
    "best_so_far": (6, 24),
    "annealed_with_ema": (6, 28),
    "unfreezing": (6, 28),
    "language_model": (5, 38),
    "evaluates_first": (6, 29),
    "sweep_task": (6, 28),
    "resumes_by_itself": (6, 28),
    "phases_and_a_first_best": (6, 23),
    "mixed_precision": (6, 28),
    "folder_by_the_clock": (6, 28),
    "next_free_folder": (6, 28),
    "hydra_application": (6, 28),
    "named_by_the_second": (6, 28),
    "batch_inference": (6, 28),
    "simulator_in_c": (6, 28),
    "reweighted_records": (6, 28),
    "lightning_callbacks": (6, 22),
    "lightning_cli": (6, 28),
    "lightning_gan": (6, 28),
    "trainer_best": (5, 30),
    "trainer_language_model": (6, 28),
}
PINNED = {
    "endless_iterator": "`batches` is an iterator",
    "sweep_worker": "it consults and appends to journal.txt before its loop",
}


def seeded_points(name, epoch, last):
    """One in each half of the training, and the end of the second epoch."""
    draw = random.Random(f"{SEED} {name}")
    return draw.randrange(1, 2 * epoch - 1), 2 * epoch, draw.randrange(2 * epoch + 2, last)


@pytest.mark.parametrize("name", RESIZED)
def test_a_resized_program_ends_as_an_undisturbed_one(tmp_path, name):
    points = seeded_points(name, *RESIZED[name])
    undisturbed = run(tmp_path / "undisturbed", PROGRAMS / f"{name}.py")
    resized = run(tmp_path / "resized", PROGRAMS / f"{name}.py", save_at=points)
    assert resized.pinned_because == ""
    assert resized.resumes >= 3 - (
        name in ("evaluates_first", "phases_and_a_first_best")
    )  # two of its requests may wait for one epoch's end
    assert resized.result == undisturbed.result != []
    assert resized.files == undisturbed.files


@pytest.mark.parametrize("name", PINNED)
def test_a_program_that_cannot_resume_exactly_is_pinned_and_runs_on(tmp_path, name):
    undisturbed = run(tmp_path / "undisturbed", PROGRAMS / f"{name}.py")
    asked = run(tmp_path / "asked", PROGRAMS / f"{name}.py", save_at=seeded_points(name, 6, 28))
    assert PINNED[name] in asked.pinned_because and PINNED[name] in asked.log
    assert (asked.resumes, asked.result, asked.files) == (0, undisturbed.result, undisturbed.files)


def test_a_release_that_we_do_not_know_is_pinned_and_runs_as_it_would_have(tmp_path):
    (tmp_path / "future.py").write_text(
        "import runpy, sys, pytorch_lightning\n"
        "pytorch_lightning.__version__ = '9.1.0'\n"
        f"sys.path.insert(0, {str(PROGRAMS)!r})\n"
        f"runpy.run_path({str(PROGRAMS / 'lightning_gan.py')!r}, run_name='__main__')\n"
    )
    undisturbed = run(tmp_path / "undisturbed", PROGRAMS / "lightning_gan.py")
    asked = run(tmp_path / "asked", tmp_path / "future.py", save_at=(3,))
    assert "it uses pytorch_lightning 9.1.0" in asked.pinned_because
    assert (asked.resumes, asked.result) == (0, undisturbed.result)


def test_a_sweep_worker_is_resized_once_it_is_given_its_trial(tmp_path):
    """That is the change which its log names."""
    undisturbed = run(tmp_path / "undisturbed", PROGRAMS / "sweep_worker.py", 1)
    resized = run(tmp_path / "resized", PROGRAMS / "sweep_worker.py", 1, save_at=seeded_points("worker", 6, 28))
    assert (resized.resumes, resized.result, resized.files) == (3, undisturbed.result, undisturbed.files)


def test_an_endless_iterator_is_resized_once_its_batches_come_from_epochs(tmp_path):
    """That is the change which its log names."""
    original = PROGRAMS / "endless_iterator.py"
    start = original.read_text().partition("batches = ")[0].replace("import steps", "import epochs")
    (tmp_path / "common.py").symlink_to(PROGRAMS / "common.py")
    (tmp_path / "changed.py").write_text(
        f"{start}loader = torch.utils.data.DataLoader(Noisy(), 8, shuffle=True)\n"
        "for _, loader in epochs(5, loader, model, optimizer):\n"
        "    for batch in loader:\n"
        "        optimizer.zero_grad()\n"
        "        loss_of(model, batch).backward()\n"
        "        optimizer.step()\n"
        "print('RESULT', weights(model))\n"
    )
    undisturbed = run(tmp_path / "undisturbed", original)
    resized = run(tmp_path / "resized", tmp_path / "changed.py", save_at=seeded_points("endless", 6, 28))
    assert (resized.pinned_because, resized.resumes) == ("", 3)
    assert resized.result == undisturbed.result != []
