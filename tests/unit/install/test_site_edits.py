"""Slurm's files in many spellings: what dedicating a GPU makes of them, and what is left when that is undone."""

import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.install.changes import apply_all, changes_to
from slurm_miso.install.gpus.inventory import Card
from slurm_miso.install.gres.layout import GresFiles, MigGres
from slurm_miso.install.gres.plan import GresPlanner
from slurm_miso.install.slurm_files.edits import edits_for, reverts_for
from slurm_miso.slurm.conf_files import ConfFile, code_for, nodes_of, pairs_of

HOOKS = Path("/etc/slurm-miso/hooks")
# GPU 0 is /dev/nvidia2, so that a match by index would take the wrong file.
CARDS = tuple(
    Card(index, minor, "NVIDIA A100-SXM4-40GB", False, 7, f"/dev/nvidia{minor}", tuple(f"/t/{n}" for n in range(7)))
    for index, minor in enumerate((2, 0, 1))
)
NODES = "NodeName=n[1-3] NodeAddr=10.0.0.[1-3] Port=[7001-7003] RealMemory=100 Gres=gpu:a100:3 # rack 4\n"
FILES = "NodeName=n[1-3] Name=gpu Type=a100 File=/dev/nvidia[0-2] Cores=0-7\n"
SETTINGS = 'GresTypes=gpu\nschedulerparameters="bf_continue,default_queue_depth=500" Licenses=matlab:2\n'


class Files:
    def __init__(self, directory, conf=SETTINGS + NODES, gres=FILES):
        self.conf, self.gres = Path(directory, "slurm.conf"), Path(directory, "gres.conf")
        self.conf.write_text("TaskPlugin=task/cgroup\n" + conf)
        self.gres.write_text(gres)
        Path(directory, "cgroup.conf").write_text("ConstrainDevices=yes\n")

    def install(self):
        planner = GresPlanner(self.conf, HOOKS, lambda node: CARDS, Config("", may_turn_off_autodetect=True))
        plan = planner.plan({"n2": planner.for_managed("n2", [0])[0]}, None, unchecked=True)
        changes = changes_to(edits_for(self.conf, HOOKS, plan.texts).files)
        apply_all(changes)
        return changes

    def uninstall(self):
        planner = GresPlanner(self.conf, HOOKS, lambda node: CARDS)
        plan = planner.plan(dict.fromkeys(planner.layouts, MigGres()), None, unchecked=True)
        apply_all(changes_to(reverts_for(self.conf, plan.texts).files))

    def texts(self):
        return {path.name: path.read_text() for path in self.conf.parent.iterdir()}

    def meaning(self):
        conf, files = ConfFile(self.conf), GresFiles.read(self.conf)
        settings = {k: v for line in conf.lines if not nodes_of(line) for k, v in line.pairs.items()}
        nodes = {node: pairs_of(code_for(it.code, [node])) for it in conf.node_lines() for node in nodes_of(it)}
        gpus = {(n, file): it.pairs.get("cores") for n in nodes for file, it in files.gpu_files(n).items()}
        return {key: sorted(value.split(",")) for key, value in settings.items()}, nodes, gpus


ONE_EACH = "".join(
    f"Name=gpu File=/dev/nvidia{n} Links={links}\n" for n, links in enumerate(("-1,1,2", "1,-1,3", "2,3,-1"))
)


@pytest.mark.parametrize(
    ("nodes", "gres", "own_gres", "own_lines"),
    [
        (NODES, FILES, "gpu:a100:2", ["Name=gpu Type=a100 File=/dev/nvidia[0,1] Cores=0-7"]),
        (
            'nodename=n1,n2 gres="gpu:3,nic:1"\n',
            "name=gpu count=3 file=/dev/nvidia[0,1-2]\n",
            "gpu:2,nic:1",
            ["name=gpu count=2 file=/dev/nvidia[0,1]"],
        ),
        (
            "NodeName=DEFAULT Gres=gpu:3\nNodeName=n[1-2]\n",
            ONE_EACH,
            "gpu:2",
            ["Name=gpu File=/dev/nvidia0 Links=-1,1", "Name=gpu File=/dev/nvidia1 Links=1,-1"],
        ),
        (
            "NodeName=n2 Gres=gpu:a100:1,gpu:t4:2\n",
            "Name=gpu Type=t4 File=/dev/nvidia[0-1]\nName=gpu Type=a100 File=/dev/nvidia2\n",
            "gpu:t4:2",
            ["Name=gpu Type=t4 File=/dev/nvidia[0-1]"],
        ),
        (
            NODES,
            "AutoDetect=nvml\n",
            "gpu:a100:2",
            ["AutoDetect=nvml", "AutoDetect=off", "Name=gpu Type=a100 File=/dev/nvidia[0,1]"],
        ),
        (
            NODES,
            "NodeName=n[1-3] AutoDetect=nvml\n",
            "gpu:a100:2",
            ["AutoDetect=off", "Name=gpu Type=a100 File=/dev/nvidia[0,1]"],
        ),
        (NODES, "AutoDetect=nvidia\n", "gpu:a100:2", ["AutoDetect=nvidia", "Name=gpu Type=a100 File=/dev/nvidia[0,1]"]),
    ],
)
def test_the_gpu_leaves_only_its_own_node_and_comes_back(tmp_path, nodes, gres, own_gres, own_lines):
    files = Files(tmp_path, SETTINGS + nodes, gres)
    before, others = files.texts(), GresFiles.read(files.conf)
    assert files.install() and not files.install()
    after = GresFiles.read(files.conf)
    assert after.gres_of == others.gres_of | {"n2": f"{own_gres},mig:g0:7"}
    for node in others.gres_of.keys() - {"n2"}:
        assert (set(after.gpu_files(node)), after.autodetect(node)) == (
            set(others.gpu_files(node)),
            others.autodetect(node),
        )
    mig_lines = [f"Name=mig Type=g0 MultipleFiles=/dev/nvidia2,/t/{n}" for n in range(7)]
    assert [line.code.removeprefix("NodeName=n2 ") for line in after.lines_for("n2")] == own_lines + mig_lines
    files.uninstall()
    assert files.texts() == before


@pytest.mark.parametrize(
    ("gres", "message"),
    [
        ("", "names no file for its GPUs"),
        (FILES + "Name=shard Count=8 File=/dev/nvidia2\n", "gres.conf:2 also uses a managed GPU"),
        ("Name=gpu File=/dev/nvidia[2-0]\n", "cannot read File="),
    ],
)
def test_files_that_are_unclear_are_not_guessed_at(tmp_path, gres, message):
    with pytest.raises(MisoError, match=message):
        Files(tmp_path, gres=gres).install()


# Each edit is a file, a pattern for the start of its live lines, and a substitution within them.
EDITS = [
    ("conf", "NodeName", "RealMemory=100", "RealMemory=90"),
    ("conf", "NodeName", " Gres=", " Features=ib Gres="),
    ("conf", "NodeName", "Gres=", "Gres=nic:2,"),
    ("conf", "schedulerparameters", "bf_continue", "bf_continue,bf_window=10080"),
    ("conf", "schedulerparameters", "bf_continue,", ""),
    ("conf", "schedulerparameters", r"depth=\d+", "depth=200000"),
    ("conf", "schedulerparameters", "matlab:2", "matlab:9,ansys:1"),
    ("conf", "GresTypes", "=", "=nic,"),
    ("conf", "GresTypes", "$", " # ours"),
    ("conf", "GresTypes", " #.*", ""),
    ("conf", "GresTypes", "^", "MaxJobCount=9\n"),
    ("conf", "NodeName", "^", "# a note\n"),
    ("gres", r"NodeName=\S+ Name=gpu", "Cores=0-7", "Cores=0-3"),
]


def edit(files, name, start, old, new):
    path = getattr(files, name)
    path.write_text(re.sub(f"(?m)^{start}.*", lambda line: re.sub(old, new, line[0], count=1), path.read_text()))


@given(st.lists(st.sampled_from([*EDITS, None]), max_size=6))
def test_the_sites_edits_survive(edits):
    """The files end as if slurm-miso had never been there. None stands for another run of `install`."""
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        untouched, files = Files(one), Files(other)
        files.install()
        for chosen in edits:
            if chosen:
                edit(untouched, *chosen)
                edit(files, *chosen)
            else:
                files.install()
        files.uninstall()
        assert files.meaning() == untouched.meaning()
        assert files.texts().keys() == untouched.texts().keys() and "slurm-miso" not in str(files.texts())
        for comment in ("# ours", "# a note", "# rack 4"):
            assert comment in files.conf.read_text() or comment not in untouched.conf.read_text()


def test_edits_to_the_first_releases_lines_survive(tmp_path):
    conf = f"""#replaced by slurm-miso: Prolog=/site/prolog
Prolog={HOOKS}/joined_prolog # added by slurm-miso
#replaced by slurm-miso: NodeName=n[1-2] Gres=gpu:3
NodeName=n1 Gres=gpu:3 # added by slurm-miso
NodeName=n2 Gres=gpu:2,mig:14 Features=ib # added by slurm-miso
#replaced by slurm-miso: NodeName=retired
#replaced by slurm-miso: HealthCheckInterval=0
HealthCheckInterval=60 # added by slurm-miso
JobSubmitPlugins=lua,throttle # added by slurm-miso
SchedulerParameters=batch_sched_delay=0,sched_min_interval=5,default_queue_depth=100000 # added by slurm-miso
Epilog=/site/new # added by slurm-miso
PrologFlags=Alloc,Contain # added by slurm-miso
JobFileAppend=1 # added by slurm-miso
"""
    files = Files(tmp_path, conf, "NodeName=n2 Name=mig Count=14 Flags=CountOnly # added by slurm-miso\n")
    files.uninstall()
    assert files.conf.read_text().splitlines()[1:] == [
        *("Prolog=/site/prolog", "NodeName=n1 Gres=gpu:3", "NodeName=n2 Gres=gpu:2 Features=ib"),
        *("HealthCheckInterval=0", "JobSubmitPlugins=throttle", "SchedulerParameters=sched_min_interval=5"),
        *("Epilog=/site/new", "PrologFlags=Contain"),
    ]
    assert not files.gres.exists()


def test_nothing_is_switched_on_and_no_plugin_is_listed_twice(tmp_path):
    settings = "CliFilterPlugins=x\nclifilterplugins=cli_filter/lua\nHealthCheckInterval=0\nHealthCheckProgram=/nhc\n"
    files = Files(tmp_path, settings + NODES)
    for name in ("job_submit.lua", "cli_filter.lua"):
        (tmp_path / name).write_text("site_rule()\n")
    before = files.texts()
    assert files.install() and not files.install()
    conf = ConfFile(files.conf)
    keys = "CliFilterPlugins", "HealthCheckInterval", "JobFileAppend", "JobRequeue"
    assert [conf.value(key) for key in keys] == ["cli_filter/lua", "0", "", ""]
    assert [files.texts()[name].startswith("--") for name in ("job_submit.lua", "cli_filter.lua")] == [True, False]
    files.uninstall()
    assert files.texts() == before


def test_a_cli_filter_that_the_site_has_moved_loads_ours(tmp_path):
    moved = tmp_path / "filter.lua"
    moved.write_text("function slurm_cli_pre_submit() return slurm.SUCCESS end\n")
    settings = f"CliFilterPlugins=lua\nCliFilterParameters=other,cli_filter_lua_path={moved}\n"
    files = Files(tmp_path, SETTINGS + settings + NODES)
    before = files.texts()
    files.install()
    assert f"{HOOKS}/cli_filter.lua" in moved.read_text() and "cli_filter.lua" not in files.texts()
    files.uninstall()
    assert files.texts() == before
