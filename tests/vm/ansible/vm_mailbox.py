"""Connects Ansible to a virtual machine through its mailbox, since the machines have no network to the host."""

from pathlib import Path

from ansible.plugins.connection import ConnectionBase

from tests.vm.machine import Machine

DOCUMENTATION = """
name: vm_mailbox
short_description: Runs tasks on a machine of the test cluster
description: Runs tasks on a machine of the test cluster
extends_documentation_fragment: [connection_pipelining]
options:
  mailbox:
    description: The machine's mailbox
    vars: [{name: mailbox}]
"""


class Connection(ConnectionBase):
    transport, has_pipelining = "vm_mailbox", True

    def _connect(self):
        mailbox = Path(self.get_option("mailbox"))
        self._machine = Machine(mailbox.name, mailbox.parent)
        return self

    def exec_command(self, cmd, in_data=None, sudoable=True):
        super().exec_command(cmd, in_data=in_data, sudoable=sudoable)
        finished = self._machine.attempt(cmd, stdin=in_data or b"")
        return finished.status, finished.output.encode(), b""

    def put_file(self, in_path, out_path):
        super().put_file(in_path, out_path)
        self._machine.write(out_path, Path(in_path).read_bytes())

    def fetch_file(self, in_path, out_path):
        raise NotImplementedError("the role fetches no file")

    def close(self):
        self._connected = False
