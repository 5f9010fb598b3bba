"""Runs the real Ansible role against the test cluster, with a deb that was built for the machines' Slurm."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.helpers import ROOT
from tests.vm.machine import SYSTEM_ROOT


def build_deb(directory, release):
    options = [f"OUT={directory}/deb-{release}", f"RELEASE={release}", "REQUIREMENTS=."]
    subprocess.run(
        [ROOT / "tests/slurm/trixie/enter.sh", SYSTEM_ROOT, *options, "packaging/build.sh", "deb"], check=True
    )
    return next((directory / f"deb-{release}").glob("*.deb"))


class Playbook:
    def __init__(self, directory, package):
        self._directory = directory
        self.config = {"spool": "/shared/slurm-miso"}
        self.variables = {
            "slurm_miso_package": str(package),
            "slurm_miso_lease_uid": 2100,
            "slurm_miso_config": self.config,
        }

    def attempt(self, *options):
        groups = {"slurm_controller": ["head"], "slurm_gpu_nodes": ["gpu1", "gpu2"], "slurm_other_nodes": ["cpu1"]}
        connection = {
            "ansible_connection": "vm_mailbox",
            "ansible_become": False,
            "ansible_pipelining": True,
            "ansible_python_interpreter": "/usr/bin/python3",
            "mailbox": f"{self._directory}/{{{{ inventory_hostname }}}}",
        }
        children = {group: {"hosts": dict.fromkeys(hosts)} for group, hosts in groups.items()}
        inventory = self._directory / "inventory.json"
        inventory.write_text(json.dumps({"all": {"vars": connection | self.variables, "children": children}}))
        environment = {
            "PYTHONPATH": str(ROOT),
            "ANSIBLE_CONNECTION_PLUGINS": str(Path(__file__).with_name("ansible")),
            "ANSIBLE_HOME": str(self._directory / "ansible"),
            "ANSIBLE_DISPLAY_SKIPPED_HOSTS": "false",
            "LC_ALL": "C.UTF-8",
        }
        return subprocess.run(
            [sys.executable, "-m", "ansible", "playbook", "-i", inventory, ROOT / "ansible/site.yml", *options],
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *options):
        """Returns how many tasks changed something."""
        finished = self.attempt(*options)
        print(finished.stdout)
        assert finished.returncode == 0
        counts = re.findall(r"(?m)^\w+ +: ok=\d+ +changed=(\d+)", finished.stdout)
        assert len(counts) == 4
        return sum(map(int, counts))
