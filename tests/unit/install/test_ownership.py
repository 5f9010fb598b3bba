"""Who owns the spool and runs the daemon, at a site whose SlurmUser is `sys`."""

import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from slurm_miso.cli import main
from slurm_miso.config import load_config
from slurm_miso.spool.layout import Spool

pytestmark = pytest.mark.skipif(os.geteuid(), reason="only root can give files away")
SYS, USER = 3, 1


class Controller:
    def __init__(self, root):
        self.root, self.config_path = root, root / "etc/slurm-miso/slurm-miso.toml"
        (root / "etc/slurm").mkdir(parents=True)

    def install(self, slurm_user, *options):
        (self.root / "etc/slurm/slurm.conf").write_text(f"ClusterName=c\nSlurmUser={slurm_user}\nNodeName=n1\n")
        arguments = "install", f"--prefix={self.root}", "--role=controller", *options
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    def spool(self):
        return Spool(Path(load_config(self.config_path).spool))

    def unit(self):
        return (self.root / "etc/systemd/system/slurm-miso.service").read_text()


@pytest.fixture
def controller(open_directory, monkeypatch):
    monkeypatch.delenv("SLURM_CONF", raising=False)
    return Controller(open_directory)


def owners(*paths):
    return {(path.stat().st_uid, path.stat().st_gid) for path in paths}


def test_a_new_site_runs_its_daemon_as_slurm_user(controller):
    assert controller.install("sys").exit_code == 0
    spool, state_dir = controller.spool().root, Path(load_config(controller.config_path).state_dir)
    assert owners(spool, *spool.iterdir(), state_dir) == {(SYS, SYS)}
    assert "\nUser=sys\nGroup=3\nCapabilityBoundingSet=\n" in controller.unit()


def test_a_spool_of_root_is_handed_over_but_users_keep_their_files(controller):
    controller.install("root")
    spool = controller.spool()
    spool.create_job_dir(USER, "7", since=5)
    (spool.job_dir(USER, "7") / "link").symlink_to(controller.config_path)
    spool.write_history(USER, [])

    assert "Would give" in controller.install("sys", "--dry-run").output and owners(spool.root) == {(0, 0)}
    assert "Gave" in controller.install("sys").output
    assert owners(spool.root, *spool.root.iterdir()) == {(SYS, SYS)}
    assert owners(spool.job_dir(USER, "7"), spool.root / f"users/{USER}") == {(USER, SYS)}
    assert owners(controller.config_path) == {(0, 0)}
    assert "own files are up to date" in controller.install("sys").output


def test_leases_never_change_their_user_unasked(controller):
    controller.install("root", "--pool=n1:0")
    refused = controller.install("sys")
    assert refused.exit_code == 1 and 'lease_user = "root"' in refused.output
    assert owners(controller.spool().root) == {(0, 0)}

    controller.config_path.write_text('lease_user = "root"\n' + controller.config_path.read_text())
    assert controller.install("sys").exit_code == 0 and "\nUser=" not in controller.unit()


def test_another_owner_for_the_spool_is_refused(controller):
    refused = controller.install("sys", "--spool-owner=bin")
    assert refused.exit_code == 1 and "set lease_user" in refused.output and not controller.config_path.exists()
