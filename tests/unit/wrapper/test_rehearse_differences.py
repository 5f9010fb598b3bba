"""Whole rehearsals of small programs: one for each kind of difference, of noise, and of write."""

import json
import os
import sys

import pytest

from tests.helpers import miso

# The second start is the one that gets interrupted. It waits at step 10, so that no test depends on timing.
PROGRAM = """
import json, os, pathlib, random, time, uuid
from slurm_miso import job
def append(name, *words):
    with open(name, "a") as file:
        print(*words, file=file)
starts = int(os.environ["STARTS"])  # only a file that is already open outlasts a run
os.write(starts, json.dumps(dict(os.environ)).encode() + b"\\n")
is_interrupted = os.pread(starts, 1 << 24, 0).count(b"\\n") == 2
checkpoint = job.checkpoint_dir() / "state.json"
state = json.loads(checkpoint.read_text()) if checkpoint.exists() else dict(step=0, weight=1.0)
def save():
    checkpoint.write_text(json.dumps(state))
{before}
for step in job.steps({steps}, save=save):
    state.update(step=state["step"] + 1, weight=state["weight"] * 0.9 + 1)
    {each}
    while is_interrupted and step == 10 and not job.save_requested():
        job.advance(0); time.sleep(0.01)
{after}
"""
DIGEST = "json.dump({}, open(os.environ['SLURM_MISO_STATE_DIGEST'], 'w'))"
BOTH_WORKSPACES = pytest.mark.parametrize("options", [[], ["--copy"]], ids=["default", "copy"])


@pytest.fixture
def work(tmp_path, monkeypatch):
    (tmp_path / "my, work").mkdir()
    with (tmp_path / "starts").open("a+") as starts:
        monkeypatch.setenv("STARTS", str(starts.fileno()))
        yield tmp_path / "my, work"


def rehearse(work, *options, before="", each="", after="", steps="range(state['step'], 20)"):
    (work / "train.py").write_text(PROGRAM.format(before=before, each=each, after=after, steps=steps))
    arguments = "--json", "--after=0", *options, sys.executable, "train.py"
    done = miso("rehearse", *arguments, cwd=work, pass_fds=[int(os.environ["STARTS"])])
    findings = json.loads(done.stdout) | {"output": done.stderr}
    assert done.returncode == bool(findings["problem"]) == (findings["verdict"] != "ready"), done.stderr
    return findings


@pytest.mark.parametrize(
    ("program", "named"),
    [
        pytest.param(
            {
                "before": "best = 99",
                "each": "if abs(step - 5) < best: best = abs(step - 5); json.dump([step], open('best.json', 'w'))",
            },
            "best.json: 0 is 11 instead of 5",
            id="a forgotten best score",
        ),
        pytest.param(
            {"before": "open('loss.csv', 'w')", "each": "append('loss.csv', f'{step},{uuid.uuid4().int}')"},
            "loss.csv: the interrupted run lacks 11 expected lines",
            id="lost rows, each with a value that varies",
        ),
        pytest.param(
            {"before": "append('loss.csv', 'step,loss')", "each": "append('loss.csv', f'{step},1')"},
            "loss.csv: the interrupted run has 1 extra line",
            id="a repeated header",
        ),
        pytest.param(
            {
                "before": "out = pathlib.Path(f'run-{time.clock_gettime(0)}'); out.mkdir()",
                "each": "append(out / 'loss.txt', step)",
            },
            "run-<time>/loss.txt: the resumed program began a second folder",
            id="a folder named by a clock that is not repeated",
        ),
        pytest.param(
            {"before": "seen = 0", "each": "seen += 1", "after": "print('seen', seen)"},
            "the last lines printed: the interrupted run has 'seen 9' instead of 'seen 20'",
            id="a printed result",
        ),
        pytest.param(
            {"before": "rate = 64", "each": "rate -= 1", "after": DIGEST.format("{'rate': rate, 'other': 1}")},
            "the training state: rate is 55 instead of 44",
            id="state that an adapter reports",
        ),
        pytest.param(
            {"before": "rate = 1.0", "each": "rate /= 2; state['weight'] += rate"},
            "job.checkpoint_dir()/state.json: weight is",
            id="state that only a checkpoint shows",
        ),
        pytest.param(
            {
                "each": "append('a.txt', step)",
                "after": "if 'SLURM_RESTART_COUNT' not in os.environ: append('b.txt', 1)",
            },
            "b.txt: the interrupted run did not write it",
            id="a missing file",
        ),
        pytest.param(
            {"after": "if 'SLURM_RESTART_COUNT' in os.environ: os.remove('train.py')"},
            "train.py: only the interrupted run wrote or deleted it",
            id="a deleted file",
        ),
    ],
)
def test_a_difference_is_named(work, program, named):
    findings = rehearse(work, **program)
    assert findings["verdict"] == "not ready"
    assert [named in difference for difference in findings["differences"]] == [True], findings["differences"]


def test_noise_is_no_difference(work):
    findings = rehearse(
        work,
        before="began = time.time(); log = f'train-{began}.log'; append(log, 'starting at', state['step'])",
        each="append(log, time.strftime('%F %T'), step); append('rows.jsonl', json.dumps([step, os.getpid()]))",
        after="print(f'weight {state[\"weight\"]}, took {time.time() - began:.2f} s')",
    )
    assert findings["verdict"] == "ready", findings
    assert {"train-<time>.log", "the last lines printed", "job.checkpoint_dir()/state.json"} <= {*findings["compared"]}
    assert [item.partition(":")[0] for item in findings["unchecked"]] == ["rows.jsonl"]


def test_weights_that_are_not_reproducible_prove_nothing(work):
    findings = rehearse(work, after=DIGEST.format("{'weight': os.urandom(8).hex()}"))
    assert findings["verdict"] == "not proven" and "already differ in the training state" in findings["problem"]


def test_the_interrupted_run_prints_last(work):
    findings = rehearse(work, before="seen = 0", each="seen += 1", after="print('seen', seen)")
    assert [line for line in findings["output"].splitlines() if line.startswith("seen")] == ["seen 20", "seen 9"]


@pytest.mark.parametrize("steps", ["range(state['step'], 10**9)", "iter(lambda: state['step'], None)"])
def test_an_endless_program_is_compared_at_one_batch(work, steps):
    findings = rehearse(work, "--compare-at=40", steps=steps, each="append('steps.txt', step)")
    assert (findings["verdict"], findings["compared_at"]) == ("ready", 40)
    assert findings["compared"] == ["job.checkpoint_dir()/state.json", "steps.txt"]


def test_each_start_has_the_environment_of_a_job(work):
    rehearse(work, after=DIGEST.format("state"))
    undisturbed, first, resumed = map(json.loads, (work / "../starts").read_text().splitlines())

    def changed(one, other):
        return {name: other.get(name) for name in one | other if one.get(name) != other.get(name)}

    assert changed(undisturbed, first).keys() == {"SLURM_MISO_SOCKET", "SLURM_MISO_STARTED_BY"}
    assert changed(first, resumed) == {
        "SLURM_MISO_SOCKET": resumed["SLURM_MISO_SOCKET"],
        "SLURM_MISO_STARTED_BY": resumed["SLURM_MISO_STARTED_BY"],
        "SLURM_MISO_HAS_SAVED": "1",
        "SLURM_MISO_RUN": "1",
        "SLURM_RESTART_COUNT": "1",
        "SLURM_MISO_SEED": None,
    }
    assert (first["SLURM_NTASKS"], first["SLURM_SUBMIT_DIR"]) == ("1", first["PWD"])


@BOTH_WORKSPACES
def test_inputs_are_readable_and_earlier_results_are_untouched(work, options):
    earlier = {work / "best.pt": "b" * (17 << 20), work / "log.txt": "old\n", work / "gone.txt": "kept"}
    for path, text in (earlier | {work / "../data": "input"}).items():
        path.write_text(text)
    findings = rehearse(
        work,
        *options,
        before=f"assert open('../data').read() == 'input' and open({str(work / 'train.py')!r}).read()",
        each="append('log.txt', step, os.getcwd())",
        after="assert os.path.getsize('best.pt') == 17 << 20; open('best.pt', 'w').write('new'); os.remove('gone.txt')",
    )
    assert findings["compared"] == ["best.pt", "gone.txt", "log.txt"] and not findings["unchecked"], findings
    assert {path: path.read_text() for path in work.iterdir() if path.name != "train.py"} == earlier


@pytest.mark.parametrize("way", ["absolute path", "link", "--isolate", "unannounced"])
def test_results_that_are_reached_another_way_are_untouched(work, way):
    results = work / "results" if way == "absolute path" else work.parent / "results"
    results.mkdir()
    (results / "best.pt").write_text("earlier")
    if way == "link":
        (work / "results").symlink_to(results)
    target = "results/best.pt" if way == "link" else str(results / "best.pt")
    extra = ["--isolate", results] if way == "--isolate" else []
    findings = rehearse(work, *extra, after=f"open({target!r}, 'w').write('new')")
    assert (results / "best.pt").read_text() == "earlier"
    assert any(name.endswith("results/best.pt") for name in findings["compared"])


def test_caches_and_temporary_files_are_not_compared(work, monkeypatch):
    (work.parent / "kernels").mkdir()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(work.parent / "kernels"))
    folders = "tempfile.mkdtemp(), '/dev/shm', os.environ['TRITON_CACHE_DIR']"
    before = f"import tempfile\nfor folder in {folders}: tempfile.mkstemp(dir=folder)"
    findings = rehearse(work, before=before, each="append('steps.txt', step)")
    assert (findings["verdict"], findings["unchecked"]) == ("ready", [])


def test_a_stopped_resume_is_reported_with_its_cause(work):
    findings = rehearse(work, before="if state['step']: job._stop('config.yaml has changed')")
    assert findings["verdict"] == "not ready"
    assert findings["problem"] == "it saved, but was stopped when it resumed: config.yaml has changed."
