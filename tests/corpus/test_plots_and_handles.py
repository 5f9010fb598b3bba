"""Figures, tables and handles on data files. A second snapshot of equal objects stands for a resumed run's."""

import csv
import io
import sys
from types import SimpleNamespace

import matplotlib
import matplotlib.pyplot as plt
import pytest

pytestmark = pytest.mark.frameworks
pytest.importorskip("torch", reason="needs the libraries that `make test-frameworks` installs")

from slurm_miso.job._resume import data_files, figures  # noqa: E402
from slurm_miso.job._resume.contents import Globals  # noqa: E402
from slurm_miso.job._resume.errors import NotResumable  # noqa: E402
from slurm_miso.job._resume.snapshot import ObjectSnapshot  # noqa: E402


@pytest.fixture(autouse=True)
def _fresh_pyplot():
    with matplotlib.rc_context():
        yield
    plt.close("all")


def start(before):
    plt.close("all")
    matplotlib.rcdefaults()
    variables = {"plt": plt, "csv": csv}
    exec(before, variables)
    snapshot = ObjectSnapshot({"__main__": Globals(variables), **figures.of_pyplot()})
    snapshot.check()
    return variables, snapshot


def run(before, epoch, *, resized):
    variables, snapshot = start(before)
    for number in range(3):
        if resized and number == 2:
            snapshot.changes()  # as for a checkpoint after which the program goes on
            saved = snapshot.changes()
            variables, snapshot = start(before)
            assert snapshot.restore(saved) == snapshot.restore(saved) == []
        variables["e"] = number
        exec(epoch, variables)
    return variables


def pictures():
    found = [plt.gcf().number]
    for number in plt.get_fignums():
        pixels = io.BytesIO()
        plt.figure(number).savefig(pixels, format="raw", dpi=30)
        found.append((number, pixels.getvalue()))
    return found


CARRIED = {
    "the current figure": ("", "plt.plot([0, e], label=str(e)); plt.legend()"),
    "axes made at first use": ("ax = None", "ax = ax or plt.subplots()[1]; ax.scatter([e], [e])"),
    "figures by name": ("", "plt.figure('b' if e else 'a'); plt.bar([e], [1]); plt.figure('a')"),
    "an image that is updated": ("im = None", "im = im or plt.imshow([[0, 3]]); im.set_data(im.get_array() + 1)"),
    "an earlier figure that is left alone": ("fig, ax = plt.subplots(); ax.plot([1])", "plt.figure(); plt.plot([e])"),
    "a style": ("", "e or plt.style.use('ggplot'); plt.clf(); plt.plot([0, e])"),
    "a closed figure that cannot be pickled": (
        "",
        "fig, axes = plt.subplots(2); axes[0].xaxis.set_major_formatter(lambda x, _: 'a'); plt.close(fig)",
    ),
}


@pytest.mark.parametrize(("before", "epoch"), CARRIED.values(), ids=CARRIED)
def test_figures_that_the_loop_makes_end_with_the_same_pixels(before, epoch):
    run(before, epoch, resized=False)
    undisturbed = pictures()
    run(before, epoch, resized=True)
    assert pictures() == undisturbed


PINNED = {
    "axes": ("ax = plt.subplots()[1]", "ax.scatter([e], [e])", "from before the loop"),
    "a line": ("line, = plt.plot([0]); plt.close()", "line.set_data([0, 1], [e, e])", "from before the loop"),
    "the current figure": ("plt.figure()", "plt.plot([e])", "from before the loop"),
    "a lambda": ("", "plt.gca().xaxis.set_major_formatter(lambda x, _: 'a')", "cannot be pickled"),
}


@pytest.mark.parametrize(("before", "epoch", "reason"), PINNED.values(), ids=PINNED)
def test_a_figure_that_cannot_be_carried_is_named(before, epoch, reason):
    with pytest.raises(NotResumable, match=rf"`.+` .*plot.* {reason}.* \(.+\)"):
        run(before, epoch, resized=True)


def test_a_table_and_a_bar_that_the_loop_fills_are_carried():
    before = "import rich.table, tqdm; table = rich.table.Table('e'); bar = tqdm.tqdm(total=3)"
    variables = run(before, "bar.update(); table.add_row(str(bar.n))", resized=True)
    variables["bar"].close()
    assert list(variables["table"].columns[0].cells) == ["1", "2", "3"]


def test_a_bar_that_the_loop_has_made_pins_a_program_that_reads_its_count():
    variables, snapshot = start("import io, tqdm; bar = None")
    exec("bar = tqdm.tqdm(total=3, file=io.StringIO()); bar.update()", variables)
    assert variables["bar"].n == 1
    with pytest.raises(NotResumable, match="`bar` would start empty"):
        snapshot.changes()
    variables["bar"].close()
    snapshot.changes()


def test_a_writer_that_is_made_at_the_first_row_writes_one_header(tmp_path):
    before = f"file = open({str(tmp_path / 'rows.csv')!r}, 'a', buffering=1); writer = None"
    epoch = (
        "if not writer: writer = csv.DictWriter(file, {'e': 0, 'f': 0}.keys(), delimiter=';'); writer.writeheader()\n"
        "writer.writerow({'e': e, 'f': 1})"
    )
    run(before, epoch, resized=True)["file"].close()
    assert (tmp_path / "rows.csv").read_text().split() == ["e;f", "0;1", "1;1", "2;1"]


class File:
    """What we use of h5py's, which the tests do not install."""

    __module__ = "h5py._hl.files"

    def __init__(self, filename, mode, swmr=False):
        self.filename, self.mode, self.swmr_mode, self.driver = filename, mode, swmr, "sec2"
        self.id, self.file = SimpleNamespace(valid=True), self

    def __reduce__(self):
        raise TypeError("h5py objects cannot be pickled")


def test_an_hdf5_file_is_opened_again_for_reading_and_left_out_once_closed(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", SimpleNamespace(File=File))
    first, later = SimpleNamespace(source=None), SimpleNamespace(source=None)
    snapshot = ObjectSnapshot({"it": first})
    first.source, first.output = File("in.h5", "r"), File("out.h5", "r+")
    with pytest.raises(NotResumable, match=r"`it\.output`"):
        snapshot.changes()
    first.output.id.valid = False
    ObjectSnapshot({"it": later}).restore(snapshot.changes())
    assert (later.source.filename, later.source.mode, hasattr(later, "output")) == ("in.h5", "r", False)


def test_an_lmdb_is_left_to_its_owner_only_if_it_is_read_only_and_all_that_has_changed():
    def environment(readonly):
        return type("Environment", (), {"__module__": "builtins", "flags": lambda _: {"readonly": readonly}})()

    assert data_files.only_opens_lmdb([environment(True)])
    assert not data_files.only_opens_lmdb([environment(False)])
    assert not data_files.only_opens_lmdb([environment(True), "is open"])
