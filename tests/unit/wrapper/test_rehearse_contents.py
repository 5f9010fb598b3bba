"""Which pairs of files count as equal. Those of real frameworks are written by the frameworks themselves."""

import collections
import gzip
import json
import os
import pickle

import numpy
import pytest

from slurm_miso.wrapper.rehearsal.comparison import compare_runs
from slurm_miso.wrapper.rehearsal.contents import read_content
from slurm_miso.wrapper.rehearsal.outputs import read_outputs
from slurm_miso.wrapper.rehearsal.times import field_without_times, without_times


def outputs_of(directory, files=(), left_by_save=()):
    directory.mkdir(exist_ok=True)
    for name, content in dict(files).items():
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    written = {path.name: path for path in directory.iterdir()}
    return read_outputs(written, set(left_by_save), directory / "no digest", b"")


def differences(tmp_path, name, *contents):
    runs = [outputs_of(tmp_path / str(index), {name: content}) for index, content in enumerate(contents)]
    return compare_runs(*runs).differences


@pytest.mark.parametrize(
    ("line", "masked"),
    [
        ("2026-03-01 12:00:59,123 loss 0.25", "<time> loss 0.25"),
        ("runs/Mar01_12-00-59_node", "runs/<time>_node"),
        ("step 3 took 0.5, 12.5 it/s, 30ms", "step 3 took <time>, <time>, <time>"),
        ("{'train_runtime': '1.5', 'train_loss': 2.5}", "{'train_runtime': '<time>', 'train_loss': 2.5}"),
        ("at 1772366459.25 epoch_time=3", "at <time> epoch_time=<time>"),
        ("loss 0.1772366459 lr 0.20260301 timesteps 40 lifetime 3, 5 steps", None),
    ],
)
def test_only_times_are_masked(line, masked):
    assert without_times(line) == (masked or line)


@pytest.mark.parametrize(("varying", "is_reproducible"), [("dt", True), ("model.weight", False)])
def test_a_duration_in_the_training_state_does_not_make_the_weights_irreproducible(tmp_path, varying, is_reproducible):
    state, runs = {"dt": "0.25", "model.weight": "tensor[2] with checksum 0000000a"}, []
    for number in range(3):
        (tmp_path / "digest").write_text(json.dumps(state | {varying: f"{state[varying]}{number}"}))
        runs.append(read_outputs({}, set(), tmp_path / "digest", b""))
    assert (compare_runs(*runs).irreproducible == []) == is_reproducible


def test_a_layer_named_after_time_is_state():
    assert field_without_times("model.time", "digest 0123") == "digest 0123"
    assert field_without_times("log_history.3.train_steps_per_second", "12.5") == "<time>"


def test_equal_pickles_with_other_bytes_are_equal(tmp_path):
    shared = [1.5, "x"]
    one, other = pickle.dumps([shared, shared, {1, 9}]), pickle.dumps([shared, list(shared), {9, 1}])
    assert one != other and not differences(tmp_path, "state.pkl", one, other)


def test_a_difference_inside_a_pickle_is_named(tmp_path):
    def state(best, scale):
        return pickle.dumps(collections.OrderedDict(weights=numpy.ones(3) * scale, same=numpy.ones(2), best=best))

    assert differences(tmp_path, "s.pkl", state(1, 1), state(2, 2)) == [
        "s.pkl: best is 2 instead of 1, weights differs"
    ]


def test_reading_a_pickle_runs_none_of_its_code(tmp_path):
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "state.pkl").write_bytes(pickle.dumps(MakesDirectory()))
    assert "made" in read_content(tmp_path / "state.pkl").fields["0"] and not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("name", "one", "other", "differs"),
    [
        ("a.gz", gzip.compress(b"x", mtime=1), gzip.compress(b"x", mtime=2), False),
        ("a.gz", gzip.compress(b"x"), gzip.compress(b"y"), True),
        ("damaged.pt", b"PK\3\4one", b"PK\3\4two", True),
        ("a.json", json.dumps({"a": 1, "eval_runtime": 2}), json.dumps({"eval_runtime": 3, "a": 1}), False),
        ("a.csv", "time,loss\n1.5,3\n", "time,loss\n2.5,3\n", False),
        ("a.csv", "time,loss\n1.5,3\n", "time,loss\n1.5,4\n", True),
        ("a.txt", "1\n2\n", "1\nresumed at 1\n2\n", False),
        ("a.txt", "1\n2\n", "1\n1\n2\n", True),
        ("a.txt", "1\n2\n", "2\n1\n", True),
        ("a.log", "loss 1\nloss 2\n", "loss 1\nloss 3\n", True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_are_compared_by_content(tmp_path, name, one, other, differs):
    assert bool(differences(tmp_path, name, one, other)) == differs


@pytest.mark.parametrize(
    ("interrupted", "differs"),
    [("run red\nloss 1 mem 9\n", False), ("run red\nloss 2 mem 9\n", True), ("loss 1 mem 9\n", True)],
)
def test_a_value_that_varies_hides_nothing_else(tmp_path, interrupted, differs):
    found = differences(tmp_path, "a.txt", "run blue\nloss 1 mem 7\n", interrupted, "run green\nloss 1 mem 8\n")
    assert bool(found) == differs


@pytest.mark.parametrize(("name", "differs"), [("last.pt", False), ("best.pt", True)])
def test_a_save_may_leave_a_checkpoint_but_may_not_replace_the_best(tmp_path, name, differs):
    undisturbed = outputs_of(tmp_path / "a", {name: pickle.dumps(100)})
    interrupted = outputs_of(tmp_path / "b", {name: pickle.dumps(130), "130.pt": b""}, [name, "130.pt"])
    assert bool(compare_runs(undisturbed, interrupted).differences) == differs


@pytest.mark.parametrize(("interrupted", "differs"), [(range(30), False), (range(4, 30), True)])
def test_runs_that_stopped_at_different_batches_compare_the_beginnings_of_logs(tmp_path, interrupted, differs):
    logs = ("\n".join(map(str, rows)) for rows in (range(20), interrupted))
    runs = [outputs_of(tmp_path / str(index), {"a.txt": log}) for index, log in enumerate(logs)]
    assert bool(compare_runs(*runs, same_batch=False).differences) == differs


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_tensors_are_compared_by_name(tmp_path, name):
    import safetensors.torch
    import torch

    def saved(directory, bias):
        directory.mkdir()
        save = torch.save if name == "model.pt" else safetensors.torch.save_file
        save({"weight": torch.ones(2, 2), "bias": torch.full((2,), bias)}, directory / name)
        return outputs_of(directory)

    first, same, other = (saved(tmp_path / str(index), bias) for index, bias in enumerate((1.0, 1.0, 2.0)))
    assert compare_runs(first, same).equal == [name]
    assert compare_runs(first, other).differences == [f"{name}: bias differs"]


@pytest.mark.frameworks
@pytest.mark.parametrize("new_style", [False, True])
def test_tensorboard_scalars_are_compared_across_event_files(tmp_path, new_style):
    tensorboard = pytest.importorskip("torch.utils.tensorboard")

    def logged(name, *parts):
        for steps in parts:
            with tensorboard.SummaryWriter(tmp_path / name) as writer:
                for step in steps:
                    writer.add_scalar("loss", step / 4, step, new_style=new_style)
        return outputs_of(tmp_path / name)

    whole = logged("whole", range(200))
    assert compare_runs(whole, logged("continued", range(90), range(90, 200))).equal == ["events.out.tfevents.*"]
    [difference] = compare_runs(whole, logged("with a gap", range(130), range(131, 200))).differences
    assert "lacks 1 expected line, 'step 130: loss=32.5'" in difference
