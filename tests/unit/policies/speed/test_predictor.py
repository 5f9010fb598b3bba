import csv
import io

import numpy as np
import pytest

from slurm_miso.policies.speed.predictor import shipped, smaller_sizes
from slurm_miso.simulator.predictor_training.examples import Examples
from slurm_miso.simulator.traces.mixes import MEASURED, read_mixes
from slurm_miso.simulator.traces.profiles import miso_curves
from tests.helpers import miso

MIXES = read_mixes(MEASURED)
HEADER = "mix,filler,mps_100,mps_50,mps_14\n"


def predict(tmp_path, text, *options):
    (tmp_path / "mixes.csv").write_text(text)
    return miso("predict", tmp_path / "mixes.csv", *options)


def test_the_error_on_mixes_that_training_left_out():
    _, unseen = Examples.of(MIXES).split()
    assert unseen.error_of(unseen.predicted_by(shipped())) <= 0.015


def test_the_order_of_the_jobs_and_the_unit_of_time_do_not_matter():
    random = np.random.default_rng(0)
    for mix in MIXES[::50]:
        order, expected = random.permutation(len(mix.times)), shipped()(mix.times, mix.kinds)
        assert np.allclose(shipped()(mix.times[order], mix.kinds[order]), expected[order], rtol=0, atol=1e-12)
        assert np.allclose(shipped()(mix.times * random.uniform(0.001, 9, (7, 1)), mix.kinds), expected)


def test_the_smaller_sizes_follow_from_the_larger():
    times = np.array([1 / np.array(it.speeds[::-1]) for it in miso_curves().values() if len(it.speeds) == 5])
    error = np.abs(smaller_sizes(times[:, :3], shipped().weights["smaller"]) / times[:, 3:] - 1)
    assert error[:, 0].mean() < 0.06 and error[:, 1].mean() < 0.15


def test_a_smaller_slice_is_never_faster_even_for_times_unlike_any_measured():
    for times in np.exp(np.random.default_rng(0).uniform(0, 2.5, (100, 3, 3))):
        assert (np.diff(shipped()(times)) >= 0).all()


def test_predict_keeps_the_rows_and_ignores_any_answers_in_them(tmp_path):
    lines = MEASURED.read_text().splitlines()[:15]
    mixed = [lines[0], *lines[1::2], *lines[2::2]]
    blanked = [mixed[0], *(",".join([*line.split(",")[:6], "", "", ""]) for line in mixed[1:])]
    said = predict(tmp_path, "\n".join(blanked)).stdout
    assert said == predict(tmp_path, "\n".join(mixed)).stdout
    for found, given in zip(csv.DictReader(io.StringIO(said)), csv.DictReader(mixed), strict=True):
        assert list(found.items())[:6] == list(given.items())[:6] and list(found) == list(given)
        assert float(found["mig_7g"]) == pytest.approx(float(given["mig_7g"]), abs=0.1)


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("0,0,1,1,1\n0,0,1,fast,1", "line 3: mps_50 is 'fast'"),
        ("0,0,1,1,", "line 2: mps_14 is empty"),
        ("0,0,1,1", "line 2: mps_14 is empty"),
        ("0,0,0,1,1", "line 2: mps_100 is 0"),
        ("0,0,1,-2,1", "line 2: mps_50 is -2"),
        ("0,0,1,nan,1", "line 2: mps_50 is 'nan'"),
        ("0,2,1,1,1", "line 2: filler is '2'"),
        ("0,0,1,1,1\n" * 8, "line 9: a mix has at most 7 jobs"),
        ("", "has no jobs"),
    ],
)
def test_predict_names_the_line_and_column_of_a_bad_value(tmp_path, rows, words):
    done = predict(tmp_path, HEADER + rows)
    assert (done.returncode, done.stdout) == (1, "") and words in done.stderr


@pytest.mark.frameworks
def test_retraining_is_seeded_and_learns(tmp_path):
    header, *rows = MEASURED.read_text().splitlines()
    (tmp_path / "few.csv").write_text("\n".join([header, *(row for row in rows if int(row.split(",")[0]) % 7 == 0)]))
    said = [miso("retrain", tmp_path / "few.csv", "--epochs", 20, "--out", tmp_path / name).stdout for name in "ab"]
    first, second = (np.load(tmp_path / name, allow_pickle=False) for name in "ab")
    assert first.files == list(shipped().weights) and all((first[name] == second[name]).all() for name in first.files)
    assert float(said[0].split()[-1]) < 0.045  # a constant gives 0.057
