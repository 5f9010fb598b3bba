"""A resumed run reads what the first run read. Where it could not, the job is pinned, or stopped."""

import shutil
import sys
from pathlib import Path

import pytest

from slurm_miso.model.messages import Phase, Verb
from slurm_miso.spool.files import write_message
from slurm_miso.wrapper.continuity import disks
from slurm_miso.wrapper.continuity.continuity import SaveRecord, StageRecord
from slurm_miso.wrapper.continuity.sources import named_in
from tests.helpers import PYTHONS, STEPPER, text_of, wait_for

TRAIN = """
import functools, inspect, json, os, pathlib, sys, time
import early, installed
from slurm_miso import job
SCRIPT = 1
found = pathlib.Path("conf/found.yaml").read_text().strip()
with open("run.yaml") as file:
    named, name = file.read().strip(), file.name
source = inspect.getsource(early).strip()
large = len(open("large.bin", "rb").read())
raw = os.read(os.open("raw.txt", os.O_RDONLY), 99)
cached = functools.lru_cache(None)(lambda: open('cached.json').read())
start = json.load(open("state.json"))
for step in job.steps(range(start, 10**6), save=lambda done: json.dump(done, open("state.json", "w"))):
    import late
    cached()
    values = SCRIPT, early.A, late.A, found, named, name, source, __name__, sys.argv[0]
    with open("rows", "a") as rows:
        print(*values, os.path.basename(__file__), sys.path[0] == os.getcwd(), open("live.txt").read(), file=rows)
    time.sleep(0.01)
"""
SMALL = "train.py", "early.py", "late.py", "run.yaml", "conf/found.yaml"
WITHOUT_A_COPY = "large.bin", "raw.txt", "cached.json", "env/site-packages/installed.py"


def start(stage, python=sys.executable):
    return stage.start(python, "train.py", "--config=run.yaml")


@pytest.fixture
def project(stage):
    for name in (*SMALL, *WITHOUT_A_COPY):
        (stage.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (stage.directory / name).write_text("A = 1\n")
    for name, text in {"train.py": TRAIN, "state.json": "0", "live.txt": "1", "large.bin": "1" * 5_000_000}.items():
        (stage.directory / name).write_text(text)
    stage.environment["PYTHONPATH"] = str(stage.directory / "env/site-packages")
    return stage


def edit(path):
    path.write_text(path.read_text().replace("1", "22", 1))


def rows_of(stage):
    return text_of(stage.directory / "rows").splitlines()


@pytest.mark.parametrize("python", PYTHONS)
def test_p13_edits_for_the_next_experiment_do_not_reach_a_resumed_run(project, python):
    start(project, python)
    project.report(lambda report: report.batches > 5)
    for name in SMALL[:3]:
        edit(project.directory / name)
    project.restart_in_place()
    saved = project.requeue()
    for name in SMALL[3:]:
        edit(project.directory / name)
    start(project, python)
    project.report(lambda report: report.run == 1 and report.batches > saved.batches + 5)
    assert set(rows_of(project)[:-1]) == {"1 1 1 A = 1 A = 1 run.yaml A = 1 __main__ train.py train.py True 1"}
    assert all("22" in (project.directory / name).read_text() for name in SMALL)


def test_a_file_that_the_loop_reads_is_as_live_as_in_an_undisturbed_run(project):
    start(project)
    project.report(lambda report: report.batches > 5)
    project.restart_in_place()
    edit(project.directory / "live.txt")
    wait_for(lambda: rows_of(project)[-1].endswith("22"))


@pytest.mark.parametrize("name", WITHOUT_A_COPY)
def test_p13_a_change_to_an_input_with_no_copy_pins_the_job_until_it_is_undone(project, name):
    start(project)
    project.report(lambda report: report.batches > 5)
    path, original = project.directory / name, project.directory / "original"
    shutil.copy2(path, original)
    edit(path)
    project.instruct(Verb.SAVE)
    report = project.report(lambda report: report.move == 1)
    assert (report.phase, report.can_save) == (Phase.RUNNING, False)
    assert report.pinned_because.startswith(f"{path.name} changed") and f"not be resized: {path.name}" in project.log
    shutil.copy2(original, path)
    project.instruct(Verb.SAVE)
    assert project.report(lambda report: report.phase is Phase.SAVED)


@pytest.mark.parametrize("name", [*WITHOUT_A_COPY, "early.py"])
def test_p13_such_a_change_while_the_job_waits_stops_it_with_its_checkpoint(project, name):
    start(project)
    saved = project.requeue()
    edit(project.directory / name) if name in WITHOUT_A_COPY else (project.directory / name).unlink()
    assert start(project).wait() == 75
    assert f"{Path(name).name} changed or was removed while the job waited" in project.log
    assert "export SLURM_MISO_RUN_ID=7-1" in project.log
    assert len(rows_of(project)) == saved.batches == int((project.directory / "state.json").read_text())


def test_a_table_on_the_command_line_that_other_jobs_append_to_is_no_input(stage):
    (table := stage.directory / "a").write_text("rate,loss\n")
    stage.start(sys.executable, STEPPER, "a")
    saved = stage.requeue()
    table.write_text("rate,loss\n0.1,2\n")
    stage.start(sys.executable, STEPPER, "a")
    assert stage.report(lambda report: report.run == 1 and report.batches > saved.batches).can_save


def test_p13_a_link_that_leads_to_the_next_version_of_the_code_pins_or_stops_the_job(stage):
    def point_at(version):
        (stage.directory / "current").unlink(missing_ok=True)
        (stage.directory / "current").symlink_to(version)

    for version in ("v1", "v2"):
        (stage.directory / version).mkdir()
        shutil.copy(STEPPER, stage.directory / version)
    point_at("v1")
    stage.start(sys.executable, "current/stepper.py", "a")
    stage.report(lambda report: report.batches > 5)
    point_at("v2")
    stage.instruct(Verb.SAVE)
    assert "leads elsewhere" in stage.report(lambda report: report.move).pinned_because
    point_at("v1")
    stage.report(lambda report: report.can_save)
    stage.requeue()
    point_at("v2")
    assert stage.start(sys.executable, "current/stepper.py", "a").wait() == 75


def test_p13_another_command_line_stops_the_job(stage):
    stage.start(sys.executable, STEPPER, "a", "--steps=9000")
    stage.requeue()
    assert stage.start(sys.executable, STEPPER, "a", "--steps=9001").wait() == 75
    assert "its command line is not the first run's" in stage.log


def test_nothing_is_copied_to_the_spool_for_a_job_that_never_saves(project):
    start(project)
    project.report(lambda report: report.batches > 5)
    assert not list(project.spool.root.rglob("input.*"))
    project.restart_in_place()
    assert {path.stat().st_mode & 0o777 for path in project.spool.root.rglob("input.*")} == {0o600}


def test_the_digests_that_an_earlier_release_recorded_still_count(stage):
    stage.start(sys.executable, STEPPER, "a")
    stage.requeue()
    (record,) = stage.spool.root.rglob("continuity.*")
    earlier = StageRecord(1, SaveRecord(None, "", {}, []), digests={str(STEPPER): "another digest"})
    write_message(record, {name: getattr(earlier, name) for name in ("starts", "last_save", "digests", "outputs")})
    assert stage.start(sys.executable, STEPPER, "a").wait() == 75 and "stepper.py changed" in stage.log


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("sh train.py --config a.yaml", ["train.py", "a.yaml"]),
        ("./sim --params=run.txt data.csv cfg=b.toml @more", ["sim", "run.txt", "data.csv", "b.toml", "more"]),
        ("sim --log run.json --out=best.yaml -o x.xml --metrics_file m.json state.json", []),
        ("sim /dev/stdout --log-config log.ini", ["log.ini"]),
    ],
)
def test_the_command_line_names_inputs_but_not_outputs(tmp_path, monkeypatch, command, expected):
    monkeypatch.chdir(tmp_path)
    Path("sim").touch(mode=0o755)
    assert [Path(path).name for path in named_in(command.split(), "state.*")] == expected


@pytest.mark.parametrize(
    ("spool", "path", "expected"),
    [
        ("/home/spool", "/home/ann/run", True),
        ("/home/spool", "/lustre/ann", True),
        ("/home/spool", "/local/ann", False),
        ("/home/spool", "/shm/ann", False),
        ("/home/spool", "/lustre/tmp/1234/out", False),
        ("/local/spool", "/disk/ann", True),
        ("/local/spool", "/shm/ann", False),
    ],
)
def test_which_disks_the_next_run_has(monkeypatch, spool, path, expected):
    mounts = {"home": "nfs4", "lustre": "lustre", "local": "xfs", "disk": "ext4", "shm": "tmpfs"}
    monkeypatch.setattr(disks, "_device_of", lambda path: list(mounts).index(path.parts[1]))
    monkeypatch.setattr(disks, "_file_system_of", lambda path: mounts[path.parts[1]])
    job = {"SLURM_JOB_ID": "1234", "TMPDIR": "/lustre/tmp/1234"}
    assert disks.Disks(Path(spool), Path("/home/ann"), job).is_shared(path) is expected


@pytest.mark.parametrize("what", ["checkpoint", "output"])
def test_p13_a_job_that_writes_to_its_own_scratch_folder_is_pinned(stage, what):
    (scratch := stage.directory / "scratch-1234").mkdir()
    stage.environment |= {"SLURM_TMPDIR": str(scratch), "SLURM_JOB_ID": "1234"}
    stage.environment |= {"SLURM_MISO_CHECKPOINTS": str(scratch)} if what == "checkpoint" else {}
    loop = f"for _ in job.steps(iter(int, 1), save=print): open('{scratch if what == 'output' else '.'}/out', 'w')"
    stage.start("--rerunnable", sys.executable, "-c", f"from slurm_miso import job\n{loop}")
    stage.report(lambda report: report.batches > 5)
    stage.instruct(Verb.SAVE)
    assert "a disk that its next run may lack" in stage.report(lambda report: report.move).pinned_because
