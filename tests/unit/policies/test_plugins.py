"""The policy of docs/simulator.md, and some faulty ones, installed as a package."""

import json
import re
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.helpers import ROOT, text_of, wait_for

PAGE = (ROOT / "docs/simulator.md").read_text()
FAULTY = """
class Crowds(GoodEnough):
    def plan(self, snapshot, memory):
        from slurm_miso.policies import Change, Place

        place = Place.whole_gpu(snapshot.gpus[0].id, snapshot.gpus[0].model)
        return Plan(tuple(Change(job.id, place, "why") for job in snapshot.jobs if not job.place))


class Raises(GoodEnough):
    def plan(self, snapshot, memory):
        return 1 / 0


CROWDS, RAISES, UNBUILT = PolicyDefinition(Crowds), PolicyDefinition(Raises), PolicyDefinition(lambda: None)
"""
FAULTY_ENTRY_POINTS = """
crowds = "good_enough:CROWDS"
raises = "good_enough:RAISES"
unbuilt = "good_enough:UNBUILT"
undeclared = "good_enough:GoodEnough"
missing = "no_such_module:POLICY"
whole = "no_such_module:POLICY"
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """The Python of a new environment, which has the package and borrows everything else from this one."""
    source, home = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("venv")
    code, project = (re.search(f"(?s)```{language}\n(.*?)```", PAGE)[1] for language in ("python", "toml"))
    (source / "good_enough.py").write_text(code + FAULTY)
    (source / "pyproject.toml").write_text(project.replace(':POLICY"\n', ':POLICY"' + FAULTY_ENTRY_POINTS))
    venv.create(home)
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": home}))
    (packages / "borrowed.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    pip = home / "bin/python", "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--no-index"
    subprocess.run([*pip, source], check=True)
    return home / "bin/python"


@pytest.fixture
def miso(python, tmp_path):
    command = python, "-m", "slurm_miso"
    return lambda *arguments: subprocess.run([*command, *arguments], capture_output=True, text=True, cwd=tmp_path)


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "t.csv").write_text("job_id,submit_s,duration_s,workload\n0,0,100,bert_8\n1,5,200,resnet_64\n")
    return tmp_path / "t.csv"


def test_the_example_runs_in_the_simulator(miso, trace):
    alone = miso("simulate", "--trace", trace, "--gpus=1", "--policy=good-enough", "--history", "--json")
    figures = json.loads(alone.stdout)
    assert (figures["jobs"], figures["restarts_per_job"], alone.stderr) == (2, 0, "")
    ours, whole = json.loads(miso("compare", trace, "--gpus=1", "--policy=Good-Enough,whole", "--json").stdout)
    assert (ours["policy"], ours["mean_jct_s"]) == ("good-enough", figures["mean_jct_s"])
    assert whole["mean_jct_s"] == (100 + 295) / 2 != ours["mean_jct_s"]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("crowds", "crowds was refused at 5 s: job 1 cannot have 7g.40gb .* overlaps the slice of job 0"),
        ("raises", r"raises was refused at 0 s: it raised ZeroDivisionError.*good_enough.py, line \d+"),
        ("unbuilt", "cannot start the policy unbuilt: it raised TypeError"),
        ("undeclared", "good_enough:GoodEnough is not a PolicyDefinition"),
        ("missing", "cannot load the policy missing .*No module named 'no_such_module'"),
        ("good-enuogh", "Did you mean 'good-enough'"),
    ],
)
def test_the_simulator_names_the_fault_in_one_line(miso, trace, policy, message):
    done = miso("simulate", "--trace", trace, "--gpus=1", "--policy", policy)
    assert done.returncode == 1 and re.fullmatch(f"slurm-miso: .*{message}.*\n", done.stderr), done.stderr


@pytest.mark.slurm
def test_the_example_runs_on_slurm(miso):
    command = re.search(r"(?m)^slurm-miso (sandbox run .*)", PAGE)[1].split()
    assert miso(*command).stdout == "3g.20gb\n"


@pytest.fixture
def cluster(start_cluster, python):
    """Only the daemon has the package. The hooks and `slurm-miso` run as on a machine that lacks it."""
    cluster = start_cluster(settings={"policy": "crowds"}, daemon=False)
    with (cluster.directory / "daemon.log").open("w") as log:
        daemon = cluster.spawn(python, "-m", "slurm_miso", "daemon", stderr=log)
    yield cluster
    daemon.terminate()
    daemon.wait()


@pytest.mark.slurm
def test_the_daemon_refuses_a_faulty_plan_and_recovers_with_another_policy(cluster, python):
    first = cluster.occupy("a")
    wait_for(lambda: cluster.has_begun("a"))
    second = cluster.occupy("b")
    wait_for(lambda: "was refused" in cluster.job(second).get("reason", ""))
    cause = f"overlaps the slice of job {first}"
    assert cause in "".join(cluster.status()["warnings"])
    wait_for(lambda: cause in text_of(cluster.directory / "daemon.log"))
    assert (cluster.field(first, "State"), cluster.field(second, "State")) == ("RUNNING", "PENDING")
    cluster.run(python, "-m", "slurm_miso", "reload")  # succeeds, although the plan is still being refused

    path = cluster.layout.config_path
    path.write_text(path.read_text().replace("crowds", "good-enuogh"))
    assert "Did you mean 'good-enough'" in cluster.run(python, "-m", "slurm_miso", "reload", check=False).stderr
    path.write_text(path.read_text().replace("good-enuogh", "good-enough"))
    cluster.run(python, "-m", "slurm_miso", "reload")
    cluster.release("a")
    wait_for(lambda: cluster.has_begun("b"))
    assert "good-enough expects" in cluster.run("slurm-miso", "explain", second).stdout
    assert "unknown policy" not in cluster.run("slurm-miso", "doctor", check=False).stdout
    path.write_text(path.read_text().replace("good-enough", "adaptiv"))
    assert "Did you mean 'adaptive'" in cluster.run("slurm-miso", "doctor", check=False).stdout
    cluster.release("b")
    assert cluster.ended(first) == cluster.ended(second) == "COMPLETED"
    cluster.assert_clean()
