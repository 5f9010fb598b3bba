"""`install` and `uninstall` on files alone."""

import os
import re
import subprocess

import pytest
from click.testing import CliRunner

from slurm_miso.cli import main
from slurm_miso.config import load_config
from slurm_miso.install.gpus.inventory import Card, tokens_of
from slurm_miso.install.install import InstallRequest, plan
from slurm_miso.install.slurm_files.lua_loading import with_last_statement
from slurm_miso.slurm.conf_files import ConfFile
from tests.helpers import MISO, ROOT

SLURM_CONF = b"""ClusterName=c # Prolog=/not/this, caf\xe9
include more.conf
schedulerparameters=bf_continue,\\
default_queue_depth=500
JobRequeue=0
Licenses=matlab:2
NodeName=DEFAULT Gres=gpu:a100:3
NodeName=gpu[01-03] CPUs=8
NodeName=DEFAULT Gres=nic:1
NodeName=big[1-2] NodeAddr=10.0.0.[1-2]
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_CONF", raising=False)
    (tmp_path / "etc/slurm").mkdir(parents=True)
    (tmp_path / "etc/slurm/slurm.conf").write_bytes(SLURM_CONF)
    (tmp_path / "etc/slurm/more.conf").write_text(f"GresTypes=gpu\nProlog={tmp_path}/own\nEpilog={tmp_path}/own\n")
    (tmp_path / "etc/slurm/more.conf").chmod(0o640)
    return tmp_path


def run(root, command, *options, status=0):
    result = CliRunner().invoke(main, [command, f"--prefix={root}", *options], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def tree(root, stamp=lambda status: status.st_mode):
    return {path: (path.is_file() and path.read_bytes(), stamp(path.stat())) for path in root.rglob("*")}


@pytest.mark.parametrize(
    ("name", "above", "below", "status"),
    [
        ("slurm.conf", "", "PrivateData=jobs\n", 0),
        ("slurm.conf", "", "# the last line has no end", 0),
        ("slurm.conf", "", "JobSubmitPlugins=throttle\n", 3),
        ("plugstack.conf", "# Ansible managed\n", "optional other.so\n", 0),
        ("plugstack.conf", "required spank_pyxis.so\n", "", 3),
    ],
)
def test_a_line_that_the_site_adds_is_drift_only_if_it_overrides_ours(root, name, above, below, status):
    run(root, "install", "--edit-slurm")
    path = root / "etc/slurm" / name
    path.write_bytes(above.encode() + path.read_bytes() + below.encode())
    run(root, "install", "--check", status=status)


def test_the_first_step_after_drift_is_the_repair_and_not_the_restart(root):
    run(root, "install", "--gpus=gpu02:0", "--edit-slurm")
    (root / "etc/slurm/plugstack.conf").write_text("")
    steps = run(root, "install", "--check", status=3).partition("Next:")[2]
    assert steps.index("install --edit-slurm") < steps.index("Stop slurmctld")


def test_a_node_with_its_own_gres_conf_installs_and_leaves_slurms_files_alone(root):
    with (root / "etc/slurm/slurm.conf").open("a") as conf:
        conf.write("NodeName=other Gres=gpu:1,mig:g0:7 # added by slurm-miso\n")
    before = tree(root / "etc/slurm")
    assert "only on the controller" in run(root, "install", "--role=node", "--gpus=other:0", "--edit-slurm")
    assert tree(root / "etc/slurm") == before
    run(root, "install", "--check")


def test_a_dry_run_shows_a_diff_and_a_second_run_changes_nothing(root):
    before, options = tree(root), ("--gpus=gpu02:0,1", "--edit-slurm")
    diff = run(root, "install", *options, "--dry-run")
    assert tree(root) == before
    assert f"+++ {root}/etc/systemd/system/slurm-miso.service" in diff and "+GresTypes=gpu,mig #" in diff

    umask = os.umask(0o077)
    try:
        run(root, "install", *options)
    finally:
        os.umask(umask)
    closed = {path.name for path in tree(root).keys() - before if not path.stat().st_mode & 0o005}
    assert closed == {"stories", "tickets"}
    assert list(load_config(root / "etc/slurm-miso/slurm-miso.toml").managed) == [("gpu02", 0), ("gpu02", 1)]
    assert not re.search("@[A-Z]", (root / "etc/systemd/system/slurm-miso.service").read_text())
    installed = tree(root, lambda status: (status.st_ino, status.st_mtime_ns))
    for again in (options, ()):
        assert run(root, "install", *again).count("up to date") == 2
    assert tree(root, lambda status: (status.st_ino, status.st_mtime_ns)) == installed


def test_the_sites_values_are_merged_and_can_be_restored(root):
    before = tree(root / "etc/slurm")
    run(root, "install", "--gpus=gpu02:0", "--gpus=big1:0")
    config_path = root / "etc/slurm-miso/slurm-miso.toml"
    cards = (Card(0, 0, "A30", True, 4, os.devnull, tokens_of(config_path, 0, 4)),)
    request = InstallRequest(config_path, root, inventories={"big1": cards})
    installation = plan(request)
    installation.write_own_files()
    installation.edit_slurm()
    said = run(root, "install")
    assert "Slurm's files are up to date" in said
    conf = ConfFile(root / "etc/slurm/slurm.conf")
    assert conf.value("SchedulerParameters").startswith("bf_continue,default_queue_depth=100000,batch_sched_delay=0")
    assert [conf.value(key) for key in ("Licenses", "JobRequeue")] == ["matlab:2,mig_slice:1", "0"]
    assert [line.code for line in conf.node_lines()][1:] == [
        "NodeName=gpu[01-03] CPUs=8",
        "NodeName=DEFAULT Gres=nic:1",
        "NodeName=big1 NodeAddr=10.0.0.1 Gres=nic:1,mig:g0:4",
        "NodeName=big2 NodeAddr=10.0.0.2",
    ]
    assert "gpu02 is left as it is: it has not reported the device files of GPU 0" in said
    assert "add --offline" in run(root, "uninstall", status=1)  # it names no controller
    run(root, "uninstall", "--offline")
    assert tree(root / "etc/slurm") == before


def test_no_gpu_is_managed_and_slurm_is_untouched_until_asked(root):
    before = tree(root / "etc/slurm")
    assert "No GPU is managed yet" in run(root, "install", "--role=node")
    assert tree(root / "etc/slurm") == before
    assert {unit.name for unit in (root / "etc/systemd/system").iterdir()} == {
        "slurm-miso-mig.service",
        "slurm-miso-watch.service",
    }


def test_a_configless_node_is_given_no_edits(root):
    cache = root / "var/spool/slurmd/conf-cache"
    cache.parent.mkdir(parents=True)
    (root / "etc/slurm").rename(cache)
    before = tree(cache)
    assert "need these edits" not in run(root, "install", "--role=node")
    run(root, "install", f"--slurm-conf={cache}/slurm.conf", "--edit-slurm")
    assert tree(cache) == before and not (root / "etc/slurm").exists()


FIRST_RELEASE = {
    "hooks (Prolog)": "#replaced by slurm-miso: Prolog=/own\nProlog={}/joined_prolog # added by slurm-miso\n",
    "`mig` GRES, which names no GPU (on old)": "NodeName=old Gres=gpu:3,mig:7 # added by slurm-miso\n",
}


@pytest.mark.parametrize("remains", FIRST_RELEASE)
@pytest.mark.parametrize("role", ["controller", "node"])
def test_a_site_of_the_first_release_is_left_alone_and_told_the_upgrade_step(root, remains, role):
    with (root / "etc/slurm/slurm.conf").open("a") as conf:
        conf.write(FIRST_RELEASE[remains].format(root / "etc/slurm-miso/hooks"))
    before = tree(root)
    said = run(root, "install", f"--role={role}", "--gpus=old:3", "--edit-slurm", status=1)
    assert f"the first release's {remains}" in said and tree(root) == before
    heading = re.search('"(.*)" in CHANGELOG.md', said)[1]
    assert f"# {heading}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_a_hook_that_slurm_conf_named_is_removed_only_by_a_second_uninstall(root):
    hooks = root / "etc/slurm-miso/hooks"
    run(root, "install", "--edit-slurm")
    with (root / "etc/slurm/slurm.conf").open("a") as conf:
        conf.write(f"TaskProlog={hooks}/task_prolog # added by slurm-miso\n")
    assert "Slurm may still call the hooks" in run(root, "uninstall", "--offline")
    assert (root / "etc/slurm/slurm.conf").read_bytes() == SLURM_CONF and (hooks / "task_prolog").exists()
    run(root, "uninstall", "--offline")
    assert not hooks.exists()


@pytest.mark.parametrize(
    ("lua", "expected"),
    [
        ("", "X\n"),
        ("function f()\nreturn 1\nend", "function f()\nreturn 1\nend\nX\n"),
        ("f()\nreturn 0 -- the end\n--[[\nend\n]]", "f()\nX\nreturn 0 -- the end\n--[[\nend\n]]"),
    ],
)
def test_our_statement_is_the_last_that_lua_runs(lua, expected):
    assert with_last_statement(lua, "X").replace(" -- added by slurm-miso", "") == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--gpus=gpu01"], "expected NODES:INDEXES"),
        (["--gpus=gpu[2-1]:0"], "runs backwards"),
        (["--gpu-model=a10"], "unknown GPU model"),
        (["--hook-env=1=2"], "expected NAME=VALUE"),
        (["--spool-owner=no-such-account"], "there is no user"),
        (["--config={}/a b.toml"], "has a space"),
        (["--slurm-conf={}/absent.conf", "--edit-slurm"], "Name Slurm's file"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(root, options, message):
    before = tree(root)
    assert message in run(root, "install", *(option.format(root) for option in options), status=1)
    assert tree(root) == before


def test_what_is_not_ours_is_never_overwritten_or_removed(root):
    run(root, "install")
    home = root / "etc/slurm-miso"
    assert "List the GPUs under [gpus]" in run(root, "install", "--gpus=gpu01:0", status=1)
    (home / "hooks/epilog").write_text("the site's")
    assert "is never overwritten" in run(root, "install", status=1)
    (root / "etc/slurm/slurm.conf").unlink()  # so that no controller is looked for
    assert "which has been edited" in run(root, "uninstall")
    assert {path for path in root.rglob("*") if path.is_file()} == {
        home / "hooks/epilog",
        home / "slurm-miso.toml",
        root / "etc/slurm/more.conf",
    }
    assert "nothing is installed" in run(root, "uninstall", status=1)


def test_the_shell_completes_commands(root):
    run(root, "install")
    script = f"""eval "$({" ".join(MISO)} completion bash)"
        COMP_WORDS=(slurm-miso doctor --hard); COMP_CWORD=2; _slurm_miso_completion slurm-miso; echo $COMPREPLY"""
    environment = os.environ | {"PATH": f"{root}/usr/local/bin:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=environment, text=True) == "--hardware\n"


def test_the_plugin_comes_first_in_the_plugstack_that_slurm_conf_names(root):
    plugstack, theirs = root / "etc/slurm/spank.conf", "required spank_pyxis.so\n"
    plugstack.write_text(theirs)
    with (root / "etc/slurm/slurm.conf").open("a") as conf:
        conf.write(f"PlugStackConfig={plugstack}\n")
    run(root, "install", "--gpus=gpu02:0", "--role=controller", "--edit-slurm")
    hooks = root / "etc/slurm-miso/hooks"
    assert plugstack.read_text() == f"include {hooks}/plugstack*.conf # added by slurm-miso\n{theirs}"
    assert not list(hooks.glob("plugstack*.conf"))
    run(root, "install", "--role=node")
    assert (hooks / "plugstack.conf").exists() and (hooks / "spank_slurm_miso.so").exists()
    run(root, "uninstall", "--offline")
    assert plugstack.read_text() == theirs and not list(hooks.glob("*spank*"))
