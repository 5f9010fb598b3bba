"""The policy of docs/writing-a-policy.md, and some faulty ones, installed as a package."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT, miso, wait_for

PAGE = (ROOT / "docs/writing-a-policy.md").read_text()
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
def package(tmp_path_factory):
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    code, project = (re.search(f"(?s)```{language}\n(.*?)```", PAGE)[1] for language in ("python", "toml"))
    (source / "good_enough.py").write_text(code + FAULTY)
    (source / "pyproject.toml").write_text(project.replace(':POLICY"\n', ':POLICY"' + FAULTY_ENTRY_POINTS))
    pip = sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--no-index"
    subprocess.run([*pip, "--target", target, source], check=True)
    return target


@pytest.fixture(autouse=True)
def installed(package, monkeypatch):
    """The hooks run Python with -I, which ignores PYTHONPATH. So they run like a node that lacks the package."""
    monkeypatch.setenv("PYTHONPATH", str(package), prepend=os.pathsep)


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "t.csv").write_text("job_id,submit_s,duration_s,workload\n0,0,100,bert_8\n1,5,200,resnet_64\n")
    return tmp_path / "t.csv"


def test_the_example_runs_in_the_simulator(trace):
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
def test_the_simulator_names_the_fault_in_one_line(trace, policy, message):
    done = miso("simulate", "--trace", trace, "--gpus=1", "--policy", policy)
    assert done.returncode == 1 and re.fullmatch(f"slurm-miso: .*{message}.*\n", done.stderr), done.stderr


@pytest.mark.slurm
def test_the_example_runs_on_slurm(tmp_path):
    command = re.search(r"(?m)^slurm-miso (sandbox run .*)", PAGE)[1].split()
    assert miso(*command, cwd=tmp_path).stdout == "3g.20gb\n"


@pytest.mark.slurm
def test_the_daemon_refuses_a_faulty_plan_and_recovers_with_another_policy(start_cluster):
    cluster = start_cluster(settings={"policy": "crowds"})
    first = cluster.occupy("a")
    wait_for(lambda: cluster.has_begun("a"))
    second = cluster.occupy("b")
    wait_for(lambda: "was refused" in cluster.job(second).get("reason", ""))
    cause = f"overlaps the slice of job {first}"
    assert cause in "".join(cluster.status()["warnings"])
    wait_for(lambda: cause in cluster.daemon_log())
    assert (cluster.field(first, "State"), cluster.field(second, "State")) == ("RUNNING", "PENDING")

    path = cluster.layout.config_path
    path.write_text(path.read_text().replace("crowds", "good-enuogh"))
    assert "Did you mean 'good-enough'" in cluster.run("slurm-miso", "reload", check=False).stderr
    path.write_text(path.read_text().replace("good-enuogh", "good-enough"))
    cluster.run("slurm-miso", "reload")
    cluster.release("a")
    wait_for(lambda: cluster.has_begun("b"))
    assert "good-enough expects" in cluster.run("slurm-miso", "explain", second).stdout
    without_package = {name: value for name, value in cluster.environment.items() if name != "PYTHONPATH"}
    assert "unknown policy" not in cluster.run("slurm-miso", "doctor", env=without_package, check=False).stdout
    cluster.release("b")
    assert cluster.ended(first) == cluster.ended(second) == "COMPLETED"
    cluster.assert_clean()
