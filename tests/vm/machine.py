"""One virtual machine: a User-Mode Linux kernel, which runs the commands that appear in a folder of the host's."""

import shlex
import subprocess
import time
import uuid
from dataclasses import dataclass

from tests.helpers import ROOT, text_of

SYSTEM_ROOT = ROOT / "build/vm/root"
SLOW_S = 300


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
        self.name, self._directory, self._mailbox = name, directory, directory / name

    def power_on(self, cables, clock_offset_s=0):
        """Each cable is one end of a socket pair, so the machines reach each other and nothing else."""
        self._mailbox.mkdir(exist_ok=True)
        self._cables, self._clock_offset_s = cables, clock_offset_s
        options = [
            *("mem=1G", "seccomp=auto", "con=null", "con0=null,fd:1", "ssl=null", "root=/dev/ubda", "rw"),
            *(f"ubd0={self._mailbox}.changes,{self._directory}/disk", f"hostfs={self._mailbox}"),
            *(f"systemd.hostname={self.name}", f"systemd.setenv=CLOCK_OFFSET_S={clock_offset_s}"),
            f"systemd.machine_id={self.name.encode().hex():0>32}",  # its Ethernet address follows from this
            *(f"vec{number}:transport=fd,fd={cable.fileno()}" for number, cable in enumerate(cables)),
        ]
        # The kernel is a program of the guest's Debian, so it runs in that chroot.
        command = [ROOT / "tests/slurm/trixie/enter.sh", SYSTEM_ROOT, "linux.uml", *options]
        with self._mailbox.with_suffix(".console").open("ab") as console:
            streams = {"stdin": subprocess.DEVNULL, "stdout": console, "stderr": console}
            self._kernel = subprocess.Popen(command, pass_fds=[cable.fileno() for cable in cables], **streams)

    def power_off(self):
        self._kernel.kill()
        self._kernel.wait()

    def cut_the_power(self):
        """The machine then boots again. Only its own disk is flushed first."""
        self.run("sync -f /")
        self.power_off()
        self.power_on(self._cables, self._clock_offset_s)

    def wait_until_booted(self):
        state = self.attempt("systemctl is-system-running --wait").output
        assert state == "running", self.run("systemctl --failed")

    def attempt(self, script, *, user=None, stdin=b""):
        """Runs a shell script as root in /root, or as the user in their home."""
        script = f"runuser -u {user} -- sh -ec {shlex.quote(f'cd; {script}')}" if user else f"cd; {script}"
        file = (self._mailbox / uuid.uuid4().hex).with_suffix
        file(".input").write_bytes(stdin)
        file(".draft").write_text(script)
        file(".draft").rename(file(".script"))
        status = wait_for(lambda: text_of(file(".status")), every_s=0.05)
        output = file(".output").read_text(errors="replace")
        for suffix in (".input", ".output", ".status"):
            file(suffix).unlink()
        return Finished(int(status), output.strip())

    def run(self, script, **options):
        finished = self.attempt(script, **options)
        assert finished.status == 0, f"{self.name}: {script}\n{finished.output}"
        return finished.output

    def write(self, path, content, user=None):
        self.run(f"cat > {shlex.quote(path)}", stdin=content, user=user)

    def copy_to(self, other, *paths):
        archive = self.run(f"tar -cP --ignore-failed-read {' '.join(paths)} 2>/dev/null | base64")
        other.run("base64 -d | tar -xP", stdin=archive.encode())
