"""What a snapshot carries, and what it refuses. A second call of the same function stands for a resumed run."""

import collections
import contextlib
import csv
import ctypes
import dataclasses
import datetime
import decimal
import functools
import gzip
import hashlib
import importlib
import io
import logging
import mmap
import multiprocessing.sharedctypes
import pathlib
import queue
import random
import re
import socket
import sqlite3
import subprocess
import sys
import threading
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType, SimpleNamespace

import numpy
import pytest

pytestmark = pytest.mark.frameworks
torch = pytest.importorskip("torch", reason="needs the libraries that `make test-frameworks` installs")

from slurm_miso.job._resume import checkpoint, checksums, loaders, namespaces, obstacles, worker_probe  # noqa: E402
from slurm_miso.job._resume.contents import Globals  # noqa: E402
from slurm_miso.job._resume.digest import digest  # noqa: E402
from slurm_miso.job._resume.errors import NotResumable  # noqa: E402
from slurm_miso.job._resume.snapshot import ObjectSnapshot  # noqa: E402


@dataclasses.dataclass
class Record:
    weight: float = 1.0


@dataclasses.dataclass(slots=True)
class SlottedRecord:
    weight: float = 1.0


@dataclasses.dataclass(eq=False)
class Node:
    next: object = None
    visits: int = 0


class Pair(ctypes.Structure):
    _fields_ = (("place", ctypes.c_double), ("speed", ctypes.c_double))


class Forgetful:
    """As gymnasium's EzPickle does, it pickles only what it was made from."""

    def __init__(self):
        self.steps = 0

    def __getstate__(self):
        return {"steps": 0}


def resumed(make, change, directory):
    """The first run's objects after the change, and those of a later run that has loaded its checkpoint."""
    first, later = SimpleNamespace(x=make()), SimpleNamespace(x=make())
    snapshot = ObjectSnapshot({"it": first})
    snapshot.check()
    change(first)
    checkpoint.write(directory / "state.pt", {"changes": snapshot.changes()})
    stored = checkpoint.Checkpoint(directory / "state.pt")
    assert ObjectSnapshot({"it": later}).restore(stored.state["changes"], adopter=stored) == []
    return first, later


def chain_of(length):
    return functools.reduce(lambda tail, _: Node(tail), range(length), None)


def last_of(node):
    while node.next:
        node = node.next
    return node


def read_only_view():
    view = numpy.zeros(4)[1:]
    view.flags.writeable = False
    return view


def shuffle_in_place(tensor):
    tensor.numpy()[:] = tensor.numpy()[::-1].copy()  # which leaves its version and its sum as they were


def on_first(name, value):
    return lambda it: setattr(it.x[0], name, value)


CARRIED = {
    "records": (lambda: [{"w": 1} for _ in range(6000)], lambda it: it.x[5999].update(w=2)),
    "lists of records": (lambda: [[{"w": 1}, {"w": 1}] for _ in range(900)], lambda it: it.x[7][1].update(w=2)),
    "a renamed key": (lambda: [{"w": 1} for _ in range(2000)], lambda it: it.x[3].update(v=it.x[3].pop("w"))),
    "1 for True": (lambda: [[True] for _ in range(2000)], lambda it: it.x[3].__setitem__(0, 1)),
    "a long tuple": (lambda: tuple([n] for n in range(6000)), lambda it: it.x[5500].append(1)),
    "a large dict": (lambda: {n: [0] for n in range(6000)}, lambda it: it.x[17].append(1)),
    "objects": (lambda: [Record() for _ in range(6000)], on_first("weight", 2.0)),
    "objects with slots": (lambda: [SlottedRecord() for _ in range(2000)], on_first("weight", 2.0)),
    "tensors in records": (lambda: [(torch.zeros(2), 1) for _ in range(2000)], lambda it: it.x[9][0].data.add_(1)),
    "arrays in records": (lambda: [{"a": numpy.zeros(2)} for _ in range(2000)], lambda it: it.x[9]["a"].fill(1)),
    "sets in records": (lambda: [{n} for n in range(2000)], lambda it: it.x[9].add("seen")),
    "a layer among records": (lambda: [*range(2000), torch.nn.ReLU()], lambda it: it.x[-1].eval()),
    "a shuffled list": (lambda: [[n] for n in range(2000)], lambda it: random.Random(0).shuffle(it.x)),
    "a long chain": (lambda: chain_of(3000), lambda it: setattr(last_of(it.x), "visits", 1)),
    "a shuffled tensor": (lambda: torch.arange(9.0), lambda it: shuffle_in_place(it.x)),
    "a large array": (lambda: numpy.zeros((300, 4000)), lambda it: it.x.__setitem__((299, 7), 1)),
    "a large new array": (lambda: None, lambda it: setattr(it, "x", numpy.arange(1e5).reshape(4, -1))),
    "a read-only view": (read_only_view, lambda it: it.x.base.fill(3)),
    "the order of a dict": (lambda: {"a": 1, "b": 2}, lambda it: it.x.update(a=it.x.pop("a"))),
    "a ctypes array": (lambda: (ctypes.c_double * 2)(), lambda it: it.x.__setitem__(1, 4)),
    "a ctypes structure": (Pair, lambda it: setattr(it.x, "speed", 4)),
    "a mapping": (lambda: mmap.mmap(-1, 8), lambda it: it.x.write(b"abc")),
    "a shared value": (lambda: multiprocessing.Value("i", 0), lambda it: setattr(it.x, "value", 3)),
    "a queue": (queue.Queue, lambda it: it.x.put(3)),
    "an event": (threading.Event, lambda it: it.x.set()),
    "a thread's own variable": (threading.local, lambda it: setattr(it.x, "count", 3)),
    "text in memory": (io.StringIO, lambda it: it.x.write("abc")),
    "a bound method": (lambda: random.Random(0).random, lambda it: it.x()),
    "an array of objects": (lambda: numpy.array([{}, {}]), lambda it: it.x[1].update(w=2)),
}


def content_of(value):
    readers = {
        dict: lambda: list(value.items()),
        mmap.mmap: lambda: (value[:], value.tell()),
        queue.Queue: lambda: value.queue,
        threading.local: lambda: vars(value),
        io.StringIO: lambda: value.getvalue(),
        numpy.ndarray: lambda: value.tolist() if value.dtype.hasobject else value,
        (ctypes.Array, Pair): lambda: bytes(value),
        multiprocessing.sharedctypes.Synchronized: lambda: value.value,
        type(len): lambda: value(),
    }
    return digest(next((read() for kind, read in readers.items() if isinstance(value, kind)), value))


@pytest.mark.parametrize(("make", "change"), CARRIED.values(), ids=CARRIED)
def test_a_change_is_carried_whatever_its_size_or_depth(tmp_path, make, change):
    first, later = resumed(make, change, tmp_path)
    assert content_of(later.x) == content_of(first.x) != content_of(make())


@pytest.mark.parametrize("seed", range(5))
def test_random_edits_of_shared_records_keep_their_values_and_their_sharing(tmp_path, seed):
    def make():
        records = [{"id": n, "tags": [n]} for n in range(1500)]
        return SimpleNamespace(all=records, train=records[:1200], favourite=records[700], hard=[])

    def edit(it, seed):
        draw = random.Random(seed)
        for _ in range(30):
            record = draw.choice(draw.choice([it.x.all, it.x.train, it.x.hard or it.x.all]))
            draw.choice([it.x.hard.append, it.x.train.append, lambda it: it["tags"].append(0)])(record)
            it.x.favourite["id"] += 1
            it.x.all.insert(draw.randrange(1400), it.x.all.pop())

    first, later = resumed(make, lambda it: edit(it, seed), tmp_path)
    for run in (first, later):
        edit(run, seed + 100)  # a record that had lost a second name would now differ
    assert vars(later.x) == vars(first.x)


def test_only_the_changed_part_of_a_large_data_set_is_saved_and_no_copy_is_kept():
    records = [[{"x": n / 7, "weight": 1.0} for n in range(250)] for _ in range(400)]
    tracemalloc.start()
    snapshot = ObjectSnapshot({"records": records})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    records[5][5]["weight"] = 0.5
    assert peak_bytes < 30 * 100_000 and len(snapshot.changes()[0]) < 30_000


def test_a_large_data_set_has_one_checksum_in_every_run_wherever_its_files_lie():
    def checksum(folder, label):
        rows = [(f"{folder}/{n}.png", label if n == 1500 else 0) for n in range(2000)]
        return ObjectSnapshot({"rows": rows}).checksums()

    assert checksum("/tmp/a1", 1) == checksum("/scratch/b22", 1) != checksum("/tmp/a1", 2)


@pytest.mark.parametrize("opener", [open, gzip.open])
def test_a_reader_goes_on_where_it_was(tmp_path, opener):
    with opener(tmp_path / "lines", "wt") as file:
        file.write("a\nb\nc\n")
    first, later = resumed(lambda: opener(tmp_path / "lines", "rt"), lambda it: it.x.readline(), tmp_path)
    assert later.x.read() == first.x.read() == "b\nc\n"


def test_a_copy_on_write_mapping_is_carried_and_a_shared_one_is_refused(tmp_path):
    numpy.save(tmp_path / "a.npy", numpy.zeros(4))
    _, later = resumed(lambda: numpy.load(tmp_path / "a.npy", "c"), lambda it: it.x.fill(2), tmp_path)
    assert later.x.tolist() == [2] * 4
    ObjectSnapshot({"data": numpy.load(tmp_path / "a.npy", "r")}).check()
    with pytest.raises(NotResumable, match="`data` maps a file for writing"):
        ObjectSnapshot({"data": numpy.load(tmp_path / "a.npy", "r+")}).check()


def test_a_new_view_of_an_array_stays_a_view(tmp_path):
    _, later = resumed(lambda: numpy.zeros(4), lambda it: setattr(it, "view", it.x[1::2]), tmp_path)
    later.x[3] = 5
    assert later.view.tolist() == [0, 5]


def test_an_object_that_pickles_only_a_part_of_itself_is_carried_whole(tmp_path):
    def replace(it):
        it.x = Forgetful()
        it.x.steps = 7

    assert resumed(Forgetful, replace, tmp_path)[1].x.steps == 7


class Handle(ctypes.c_void_p):
    pass


def contours():
    return importlib.import_module("contourpy").contour_generator(z=numpy.eye(2))


def paged_tensor():
    tensor = torch.zeros(2)
    tensor.is_paged = True
    return tensor


PINNED_AT_ONCE = {
    "state in C": (zlib.compressobj, "is a Compress, whose state in C cannot be seen"),
    "a pointer": (lambda: ctypes.pointer(ctypes.c_int()), "whose state in C cannot be seen"),
    "a subclass of a class in C": (Handle, "whose state in C cannot be seen"),
    "a C library": (lambda: ctypes.CDLL(None), "is a C library"),
    "a compiled module": (lambda: importlib.import_module("contourpy._contourpy"), "is compiled code"),
    "an object of pybind11": (contours, "whose state in C cannot be seen"),
    "a function of a C library": (lambda: ctypes.CDLL(None).rand, "whose state in C cannot be seen"),
    "a pipe to a process": (lambda: multiprocessing.Pipe()[0], "reaches another process"),
    "a socket": (lambda: socket.socketpair()[0], "is an open connection"),
    "a database": (lambda: sqlite3.connect(":memory:"), "is an open connection"),
    "paged state": (paged_tensor, "is paged optimizer state"),
}


@pytest.mark.parametrize(("make", "reason"), PINNED_AT_ONCE.values(), ids=PINNED_AT_ONCE)
@pytest.mark.parametrize("records", [0, 2000])
def test_what_cannot_be_seen_into_is_named_at_the_start(make, reason, records):
    with pytest.raises(NotResumable, match=rf"`world\.parts\[.*` .*{reason}.* \(.+\)"):
        ObjectSnapshot({"world": SimpleNamespace(parts=[*range(records), make()])}).check()


def test_a_process_is_an_obstacle_only_while_it_runs():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        snapshot = ObjectSnapshot({"simulator": process})
        with pytest.raises(NotResumable, match="`simulator` reaches another process"):
            snapshot.check()
    snapshot.check()


def test_a_thread_that_runs_the_users_code_is_an_obstacle():
    stop = threading.Event()
    thread = threading.Thread(target=lambda: stop.wait(), name="producer", daemon=True)
    thread.start()
    try:
        with pytest.raises(NotResumable, match="`producer` is work in another thread"):
            obstacles.check_threads(waits=True)
    finally:
        stop.set()
        thread.join()
    obstacles.check_threads(waits=True)


def test_dropout_in_cudnn_is_an_obstacle(monkeypatch):
    layers = {"plain": torch.nn.LSTM(2, 2, 2), "dropping": torch.nn.GRU(2, 2, 2, dropout=0.1)}
    snapshot = ObjectSnapshot(layers)
    snapshot.check()
    monkeypatch.setattr(torch.nn.Parameter, "is_cuda", True, raising=False)
    with pytest.raises(NotResumable, match="`dropping` has dropout in cuDNN"):
        snapshot.check()


PINNED_AT_A_SAVE = {
    "an object in a set": (lambda: {Node()}, lambda it: setattr(next(iter(it.x)), "visits", 1), "only a set"),
    "cached draws": (lambda: functools.cache(lambda n: random.random()), lambda it: it.x(1), "caches random results"),
    "a hash": (hashlib.md5, lambda it: it.x.update(b"a"), "has changed in C"),
    "a table's reader": (lambda: csv.reader(["a", "b"]), lambda it: next(it.x), "is an iterator"),
    "a generator that has ended": (lambda: (n for n in range(2)), lambda it: list(it.x), "is an iterator"),
    "a file in a for statement": (lambda: pathlib.Path(__file__).open(), lambda it: next(it.x), "is a file whose"),  # noqa: SIM115
    "a new pipe": (lambda: None, lambda it: setattr(it, "x", multiprocessing.Pipe()[0]), "reaches another process"),
    "new paged state": (dict, lambda it: it.x.update(moment=paged_tensor()), "is paged optimizer state"),
}


@pytest.mark.parametrize(("make", "change", "reason"), PINNED_AT_A_SAVE.values(), ids=PINNED_AT_A_SAVE)
def test_a_change_that_cannot_be_carried_is_named(make, change, reason):
    state = SimpleNamespace(x=make())
    snapshot = ObjectSnapshot({"it": state})
    snapshot.check()
    snapshot.changes()
    change(state)
    with pytest.raises(NotResumable, match=rf"`it\.x.*{reason}.* \(.+\)"):
        snapshot.changes()


def test_ordinary_objects_are_no_obstacle():
    import omegaconf
    import PIL.Image
    import tokenizers
    import tqdm

    def ordinary():
        return [
            *(datetime.datetime.now(datetime.UTC), decimal.Decimal(1), pathlib.Path("a"), re.compile("a"), slice(2)),
            *(numpy.float32(1), numpy.dtype("f4"), numpy.str_("a"), collections.Counter("ab"), ValueError("a")),
            *(torch.float16, torch.device("cpu"), torch.Size([1]), torch.eye(2).to_sparse(), torch.Generator()),
            *(omegaconf.OmegaConf.create({"a": [1, "${b}"], "b": 2}), PIL.Image.new("L", (2, 2))),
            tokenizers.Tokenizer(tokenizers.models.BPE()),
        ]

    tools = [logging.getLogger("a"), tqdm.tqdm(disable=True), threading.Lock(), ThreadPoolExecutor(1), sys.stdout]
    functions = [numpy.sin, numpy.mean, torch.relu, torch.Tensor.add, len, str.lower, functools.cache(chain_of)]
    variables = {"before": [*ordinary(), *tools, *functions, torch.jit.script(torch.nn.Linear(1, 1)), torch.no_grad()]}
    snapshot = ObjectSnapshot({"program": Globals(variables)})
    variables.update(made=ordinary(), start=torch.Event(), stream=torch.Stream(), mode=contextlib.nullcontext())
    functions[-1](3)
    snapshot.check()
    later = {"before": variables["before"]}
    assert ObjectSnapshot({"program": Globals(later)}).restore(snapshot.changes()) == []
    assert set(later) == {"before", "made", "mode"} and later["made"][:5] == variables["made"][:5]


class Wrapper:
    def __init__(self):
        self.saved = SimpleNamespace(handle=zlib.compressobj(), owner=self)
        self.forgotten = SimpleNamespace(rule=None)

    def state_dict(self):
        return self._describe()

    def _describe(self):
        return {"state": str(self.saved)}


def test_a_named_part_covers_only_what_its_state_dict_uses():
    part = Wrapper()
    snapshot = ObjectSnapshot({"handle": part.saved.handle, "part": part}, trusted=[part])
    snapshot.check()
    part.saved.rule = lambda: 1
    snapshot.changes()
    part.forgotten.rule = lambda: 1
    with pytest.raises(NotResumable, match=r"`part\.forgotten\.rule` has changed to a function"):
        snapshot.changes()


def test_the_globals_of_an_imported_library_are_carried(monkeypatch):
    def start():
        library = ModuleType("simulator")
        vars(library).update(__file__="/site-packages/simulator.py", steps=0, noise=random.Random(0), step=lambda: 1)
        monkeypatch.setitem(sys.modules, "simulator", library)
        return library, ObjectSnapshot(namespaces.of_libraries([Globals({"simulator": library, "numpy": numpy})]))

    first, snapshot = start()
    first.steps = first.noise.random()
    later, later_snapshot = start()
    assert later_snapshot.restore(snapshot.changes()) == []
    assert (later.steps, later.noise.random()) == (first.steps, first.noise.random())


def test_the_sums_that_a_gpu_sends_follow_the_order_of_its_values():
    def sums(tensor):
        return digest(checksums.row_and_column_sums(tensor))

    values = torch.arange(4096.0).view(64, 64)
    others = [values.flip(0), values.flip(1), -values, values.T.contiguous()]
    for first, second in [(0, 1), (0, 1021), (5, 4095)]:
        swapped = values.flatten().clone()
        swapped[[first, second]] = swapped[[second, first]]
        others.append(swapped)
    assert sums(values) == sums(values.clone()) and sums(values) not in map(sums, others)


def test_a_digest_reaches_any_depth():
    first, second = chain_of(3000), chain_of(3000)
    last_of(first).visits, last_of(second).visits = first, second  # a cycle
    assert digest(first) == digest(second)
    last_of(second).visits = 1
    assert digest(first) != digest(second)


def test_each_tensor_goes_to_its_own_device_once_and_leaves_the_file(tmp_path, monkeypatch):
    """The meta device stands for a GPU."""
    flat = torch.arange(6.0)
    checkpoint.write(tmp_path / "a.pt", {"changes": [flat[:3], flat[3:], torch.ones(1)]})
    note = checkpoint.Checkpoint._note_device
    as_if_large_ones_were_on_a_gpu = lambda it, storage, _: note(it, storage, "meta" if len(storage) > 4 else "cpu")  # noqa: E731
    monkeypatch.setattr(checkpoint.Checkpoint, "_note_device", as_if_large_ones_were_on_a_gpu)
    stored = checkpoint.Checkpoint(tmp_path / "a.pt")
    assert {it.device.type for it in stored.state["changes"]} == {"cpu"}
    head, tail, step = map(stored.adopt, stored.state["changes"])
    assert [it.device.type for it in (head, tail, step)] == ["meta", "meta", "cpu"]
    assert head.untyped_storage() is tail.untyped_storage() and tail.storage_offset() == 3
    step += 1
    stored.begin_again()
    assert stored.adopt(stored.state["changes"][2]).data_ptr() == step.data_ptr() and step.item() == 1
    stored.close()
    assert str(tmp_path) not in pathlib.Path("/proc/self/maps").read_text()


class Rows(torch.utils.data.Dataset):
    def __init__(self, on_load=lambda rows, index: None):
        self.on_load, self.cache, self.records = on_load, {}, [{"loads": 0} for _ in range(2000)]
        self.noise = [*range(2000), random.Random(0)]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.on_load(self, index)
        return self.cache.setdefault(index, torch.ones(2))


def pair_up(rows):
    if len(rows) % 2:
        raise ValueError("a batch must be even")
    return torch.stack(rows)


@pytest.mark.parametrize(
    ("on_load", "reason"),
    [
        (lambda rows, index: None, None),
        (lambda rows, index: index == 3 and random.random(), "draw random numbers"),
        (lambda rows, index: rows.noise[-1].random(), "draw random numbers"),
        (lambda rows, index: rows.records[0].update(loads=rows.records[0]["loads"] + 1), "change `dataset.records`"),
        (lambda rows, index: 1 / 0, "may have state of their own, as a trial batch raised ZeroDivisionError"),
    ],
)
def test_persistent_workers_are_tried_on_whole_batches(capfd, on_load, reason):
    loader = torch.utils.data.DataLoader(Rows(on_load), 4, num_workers=1, persistent_workers=True, collate_fn=pair_up)
    with (
        pytest.raises(NotResumable, match=f"{reason}.*persistent_workers=False") if reason else contextlib.nullcontext()
    ):
        worker_probe.check(loader)
    assert "Traceback" not in capfd.readouterr().err


def test_a_short_pass_over_a_large_data_set_is_examined_only_when_a_save_waits(monkeypatch):
    monkeypatch.setattr(loaders, "_CHEAP_S", 0)
    monkeypatch.setattr(loaders, "_LARGEST_SHARE_OF_A_PASS", 0)
    position = loaders.LoaderPosition([torch.utils.data.DataLoader(Rows())])
    readiness = []
    for _ in range(4):
        position.begin_pass()
        readiness.append(position.is_ready())
    assert readiness == [True, False, True, False]
