"""One QEMU virtual machine, driven through QEMU's guest agent."""

import base64
import json
import os
import random
import shlex
import socket
import subprocess
import time
from dataclasses import dataclass

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"
SLOW_S = 600  # without KVM, a machine is 10 to 20 times slower than its host


def wait_for(condition, every_s=1.0):
    """Polls more slowly than the other tests do, because each question takes time from the machines."""
    deadline = time.monotonic() + SLOW_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {SLOW_S} s"
        time.sleep(every_s)
    return result


@dataclass
class Finished:
    status: int
    output: str


class Machine:
    def __init__(self, name, directory):
        self.name, self._directory = name, directory

    def boot(self, image, number, peers, clock_offset_s):
        """The first machine holds the Ethernet hub. The others plug into it through Unix sockets, not the host's network."""
        here = self._directory / self.name
        cable = "stream,addr.type=unix,id={0},server={1},addr.path=" + f"{self._directory}/{{0}}.cable"
        if number == 0:
            networks = ["hubport,id=card,hubid=0"]
            for peer in peers:
                networks += [cable.format(peer, "on"), f"hubport,id=to-{peer},hubid=0,netdev={peer}"]
        else:
            wait_for(here.with_suffix(".cable").exists)
            networks = [cable.format(self.name, "off")]
        clock = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(time.time() + clock_offset_s))
        options = [
            ("-accel", "kvm" if os.access("/dev/kvm", os.W_OK) else "tcg"),
            *(("-m", "1024"), ("-display", "none"), ("-rtc", f"base={clock}"), ("-serial", f"file:{here}.console")),
            *(("-kernel", image.kernel), ("-initrd", image.initrd), ("-device", "virtio-rng-pci")),
            ("-append", f"root=/dev/vda rw console=ttyS0 quiet mitigations=off systemd.hostname={self.name}"),
            ("-drive", f"file={image.disk},format=raw,if=virtio,snapshot=on"),
            *(("-netdev", network) for network in networks),
            (
                "-device",
                f"virtio-net-pci,netdev={self.name if number else 'card'},mac=52:54:00:00:00:0{number},romfile=",
            ),
            ("-chardev", f"socket,id=agent,path={here}.agent,server=on,wait=off"),
            *(("-device", "virtio-serial"), ("-device", "virtserialport,chardev=agent,name=org.qemu.guest_agent.0")),
        ]
        command = ["qemu-system-x86_64", "-nodefaults", *(str(word) for pair in options for word in pair)]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def _ask(self, command, limit_s=SLOW_S, **arguments):
        with socket.socket(socket.AF_UNIX) as agent:
            agent.settimeout(limit_s)
            agent.connect(str(self._directory / f"{self.name}.agent"))
            # The channel may still hold the answer to a question that timed out.
            number = random.getrandbits(31)
            agent.sendall(json.dumps({"execute": command, "arguments": arguments, "id": number}).encode() + b"\n")
            answer = next(it for it in map(json.loads, agent.makefile("rb")) if it.get("id") == number)
        assert "return" in answer, answer
        return answer["return"]

    def answers(self):
        try:
            return self._ask("guest-ping", limit_s=3) == {}
        except (TimeoutError, FileNotFoundError, ConnectionRefusedError):
            return False

    def wait_until_booted(self):
        wait_for(self.answers)
        state = self.attempt("systemctl is-system-running --wait").output
        assert state == "running", self.run("systemctl --failed")

    def _start(self, script, stdin=b""):
        arguments = {"input-data": base64.b64encode(stdin).decode(), "capture-output": True}
        shell = {"path": "/bin/sh", "arg": ["-ec", f"exec 2>&1; {script}"], "env": [f"PATH={PATH}", "HOME=/root"]}
        return self._ask("guest-exec", **shell, **arguments)["pid"]

    def attempt(self, script, *, user=None, stdin=b""):
        """Runs a shell script as root in /root, or as the user in their home."""
        script = f"runuser -u {user} -- sh -ec {shlex.quote(f'cd; {script}')}" if user else f"cd; {script}"
        pid = self._start(script, stdin)
        result = wait_for(lambda: (it := self._ask("guest-exec-status", pid=pid))["exited"] and it, every_s=0.2)
        output = base64.b64decode(result.get("out-data", "")).decode(errors="replace")
        return Finished(result.get("exitcode", -1), output.strip())

    def run(self, script, **options):
        finished = self.attempt(script, **options)
        assert finished.status == 0, f"{self.name}: {script}\n{finished.output}"
        return finished.output

    def write(self, path, content, user=None):
        self.run(f"cat > {shlex.quote(path)}", stdin=content, user=user)

    def copy_to(self, other, *paths):
        archive = self.run(f"tar -cP --ignore-failed-read {' '.join(paths)} 2>/dev/null | base64")
        other.run("base64 -d | tar -xP", stdin=archive.encode())

    def cut_the_power(self):
        """The machine then boots again. Only its own disk is flushed first."""
        reset = "sh -c 'echo b > /proc/sysrq-trigger'"
        self.run(f"sync -f /; systemd-run --quiet --on-active=2 --timer-property=AccuracySec=1ms {reset}")
        wait_for(lambda: not self.answers())
