"""The parts of the adapters, in one process: a second call of the same function stands for a resumed run."""

import collections
import copy
import io
import itertools
import pickle
import random
import threading
from types import SimpleNamespace

import numpy
import pytest

pytestmark = pytest.mark.frameworks
torch = pytest.importorskip("torch", reason="needs the libraries that `make test-frameworks` installs")

from slurm_miso.job._resume import frames, imports, stand_in  # noqa: E402
from slurm_miso.job._resume.digest import digest  # noqa: E402
from slurm_miso.job._resume.errors import NotResumable  # noqa: E402
from slurm_miso.job._resume.snapshot import ObjectSnapshot  # noqa: E402


class Slotted:
    __slots__ = ("count",)


def objects():
    torch.manual_seed(0)
    model, seen = torch.nn.Linear(2, 2), [0]
    return SimpleNamespace(
        model=model,
        optimizer=torch.optim.Adam(model.parameters()),
        average=model.weight.detach().clone(),
        by_id={id(model.weight): 0},
        array=numpy.zeros(3),
        queue=collections.deque(maxlen=2),
        names={"a"},
        slotted=Slotted(),
        seen=seen,
        alias=seen,
        shuffler=random.Random(0),
        noise=numpy.random.default_rng(0),
        generator=torch.Generator().manual_seed(0),
        best=None,
        temporary=1,
    )


def take_a_step(it):
    it.model(torch.ones(2)).sum().backward()
    it.optimizer.step()


CHANGES = {
    "an optimizer's step": (take_a_step, lambda it: [it.model.weight, it.optimizer.state[it.model.weight]]),
    "a gradient": (take_a_step, lambda it: it.model.bias.grad),
    "a write through .data": (lambda it: it.average.data.mul_(2), lambda it: it.average),
    "a frozen parameter": (lambda it: it.model.requires_grad_(False), lambda it: it.model.bias.requires_grad),
    "a rate": (lambda it: it.optimizer.param_groups[0].update(lr=3), lambda it: it.optimizer.param_groups[0]["lr"]),
    "a dict keyed by id": (
        lambda it: it.by_id.update({id(it.model.weight): 5}),
        lambda it: it.by_id[id(it.model.weight)],
    ),
    "an array": (lambda it: it.array.fill(2), lambda it: it.array),
    "a deque": (lambda it: it.queue.extend("abc"), lambda it: (it.queue, it.queue.maxlen)),
    "a set": (lambda it: it.names.add("b"), lambda it: it.names),
    "a slot": (lambda it: setattr(it.slotted, "count", 4), lambda it: getattr(it.slotted, "count", None)),
    "a list with two names": (lambda it: it.seen.append(1), lambda it: (it.alias, it.alias is it.seen)),
    "Python's generator": (lambda it: it.shuffler.random(), lambda it: it.shuffler.random()),
    "numpy's generator": (lambda it: it.noise.random(), lambda it: it.noise.random()),
    "PyTorch's generator": (
        lambda it: torch.rand(1, generator=it.generator),
        lambda it: torch.rand(1, generator=it.generator),
    ),
    "a deleted variable": (lambda it: delattr(it, "temporary"), lambda it: hasattr(it, "temporary")),
    "a view of the live weights": (
        lambda it: setattr(it, "best", it.model.state_dict()),
        lambda it: it.best and it.best["weight"].data_ptr() == it.model.weight.data_ptr(),
    ),
}


@pytest.mark.parametrize(("change", "read"), CHANGES.values(), ids=CHANGES)
def test_a_later_run_gets_each_kind_of_change(change, read):
    first, untouched, later = objects(), objects(), objects()
    snapshot = ObjectSnapshot({"it": first})
    change(first)
    torch.save(snapshot.changes(), stored := io.BytesIO())
    stored.seek(0)
    assert ObjectSnapshot({"it": later}).restore(torch.load(stored, weights_only=False)) == []
    assert digest(read(later)) == digest(read(first)) != digest(read(untouched))


def test_what_has_not_changed_keeps_the_later_runs_value():
    first, later = SimpleNamespace(step=0, slice="7g"), SimpleNamespace(step=0, slice="1g")
    snapshot = ObjectSnapshot({"it": first})
    first.step = 5
    ObjectSnapshot({"it": later}).restore(snapshot.changes())
    assert vars(later) == {"step": 5, "slice": "1g"}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda it: next(it.numbers), "`it.numbers` is an iterator"),
        (lambda it: setattr(it, "rule", lambda: 1), "`it.rule` has changed to a function"),
        (lambda it: it.things.append(threading.Lock()), "`it.things` has changed to a list"),
    ],
)
def test_a_change_that_cannot_be_saved_is_named(change, reason):
    state = SimpleNamespace(numbers=iter([1, 2]), rule=None, things=[])
    snapshot = ObjectSnapshot({"it": state})
    snapshot.changes()
    change(state)
    with pytest.raises(NotResumable, match=reason):
        snapshot.changes()


def test_an_object_that_the_later_run_lacks_is_reported():
    first = {"history": []}
    snapshot = ObjectSnapshot({"it": first})
    first["history"].append(1)
    assert ObjectSnapshot({"it": {}}).restore(snapshot.changes()) == ["it['history']"]


@pytest.mark.parametrize("real", [torch.utils.data.DataLoader(range(6), 2), [1, 2, 3], range(3), (1, 2), {"a": 1}])
def test_the_stand_in_behaves_as_the_loader(real):
    loader = stand_in.for_loader(real, lambda: iter(real))
    for behaviour in (
        len,
        bool,
        repr,
        dir,
        lambda it: it.__class__,
        lambda it: type(it).__name__,
        lambda it: it == real,
    ):
        assert behaviour(loader) == behaviour(real)
    for name in ("__getitem__", "__contains__", "__reversed__", "__call__", "__next__", "dataset"):
        assert hasattr(loader, name) == hasattr(real, name)
    assert isinstance(loader, type(real)) and digest(list(loader)) == digest(list(real))
    assert type(copy.deepcopy(loader)) is type(pickle.loads(pickle.dumps(loader))) is type(real)


def test_the_stand_in_passes_changes_and_errors_on():
    real = torch.utils.data.DataLoader(range(6), 2)
    loader = stand_in.for_loader(real, lambda: iter(real))
    loader.collate_fn = sum
    assert list(loader) == list(real) == [1, 5, 9]
    with pytest.raises(ValueError, match="should not be set"):
        loader.batch_size = 3
    assert type(type(loader)(loader.dataset)) is torch.utils.data.DataLoader
    assert stand_in.for_loader([1, 2, 3], list)[1:] == [2, 3]


@pytest.fixture
def asked_is_ours(monkeypatch):
    """`Asked` stands for the adapter, whose own frames are left out."""
    stack, own = frames.stack, Asked.__next__.__code__
    monkeypatch.setattr(frames, "stack", lambda: [frame for frame in stack()[1:] if frame.f_code is not own])


class Asked:
    """Yields what `ForLoop` makes of the statement that asks it for an item."""

    def __init__(self):
        self.answers = []

    def __iter__(self):
        return self

    def __next__(self):
        if self.answers:
            raise StopIteration
        loop = frames.ForLoop(self)
        try:
            self.answers.append(loop.counts())
            loop.advance_counts(10)
        except NotResumable as error:
            self.answers.append(str(error))
        return "item"


def passed_on(items):
    yield from items


def numbered(items):
    for pair in enumerate(items, 1):  # noqa: UP028
        yield pair


@pytest.mark.parametrize(
    ("wrap", "item"),
    [
        (iter, "item"),
        (enumerate, (10, "item")),
        (lambda it: enumerate(passed_on(it), 5), (15, "item")),
        (lambda it: enumerate(numbered(it)), (10, (11, "item"))),
    ],
)
def test_each_enumerate_around_the_loader_is_moved_on(asked_is_ours, wrap, item):
    seen = []
    for each in wrap(Asked()):
        seen.append(each)
    assert seen == [item]


def test_a_loop_with_hidden_state_is_refused(asked_is_ours):
    asked = [Asked() for _ in range(5)]
    for _ in zip(range(3), asked[0], strict=False):
        pass
    for _ in itertools.islice(passed_on(asked[1]), 3):
        pass
    assert [item for item in asked[2]] == [next(asked[3])] == ["item"] * sum(1 for _ in asked[4])  # noqa: C416
    reasons = ["through zip", "through islice", *["plain `for`"] * 3]
    assert all(reason in it.answers[0] for reason, it in zip(reasons, asked, strict=True))


def test_a_library_that_pip_put_beside_the_users_modules_is_not_the_users(tmp_path, monkeypatch):
    (tmp_path / "library-1.0.dist-info").mkdir()
    (tmp_path / "library-1.0.dist-info/RECORD").write_text("library/core.py,sha256=0,1\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert [imports.is_user_file(str(tmp_path / name)) for name in ("library/core.py", "train.py")] == [False, True]
