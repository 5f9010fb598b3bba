"""Four virtual machines as one Slurm cluster, and what its administrator and its users do there."""

import json
import shlex
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from tests.helpers import OVER, ROOT, STEPPER
from tests.vm.image import ADDRESSES, SWITCH, make_image
from tests.vm.machine import SYSTEM_ROOT, Machine, wait_for

RELEASE = "e6250e5"
CONFIG = "/etc/slurm-miso/slurm-miso.toml"
SLURM_FILES = "cd /etc/slurm && tail -n +1 *.conf *.lua 2>/dev/null || true"
_CLOCK_OFFSETS_S = {"gpu1": 40, "gpu2": -40}
_SHARED_FILES = ("gres.conf", "plugstack.conf", "cli_filter.lua", "slurm.conf")


def on_each(machines, work):
    with ThreadPoolExecutor(len(machines)) as pool:
        return list(pool.map(work, machines))


@contextmanager
def booted(directory):
    """The directory must be inside the checkout, which is all that the machines' kernels see of the host."""
    make_image(SYSTEM_ROOT, directory)
    cluster = VirtualCluster(directory)
    with ExitStack() as stack:
        cables = {name: socket.socketpair(type=socket.SOCK_DGRAM) for name in ADDRESSES if name != SWITCH}
        for end in (end for pair in cables.values() for end in pair):
            stack.enter_context(end)
        for machine in cluster.machines:
            ends = [pair[0] for pair in cables.values()] if machine.name == SWITCH else [cables[machine.name][1]]
            machine.power_on(ends, _CLOCK_OFFSETS_S.get(machine.name, 0))
            stack.callback(machine.power_off)
        on_each(cluster.machines, Machine.wait_until_booted)
        cluster.wait_for_slurm()
        yield cluster


def build_wheel(directory, commit=None):
    source = ROOT
    if commit:
        (source := directory / commit).mkdir()
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
        subprocess.run(["tar", "-xC", source], input=archive, check=True)
    output = directory / f"wheel-{commit}"
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", output], cwd=source, check=True)
    return next(output.glob("*.whl"))


class VirtualCluster:
    def __init__(self, directory):
        self.directory, self.machines = directory, [Machine(name, directory) for name in ADDRESSES]
        self.head, self.cpu1, self.gpu1, self.gpu2 = self.machines
        self.gpu_nodes, self.ours = [self.gpu1, self.gpu2], [self.head, self.gpu1, self.gpu2]
        self.has_failed = False

    def machine(self, name):
        return next(it for it in self.machines if it.name == name)

    # The administrator

    def install_package(self, machines, commit=None):
        wheel = build_wheel(self.directory, commit)

        def install(machine):
            machine.write(wheel.name, wheel.read_bytes())
            # The machines cannot reach an index, so the dependencies are already there.
            machine.run(f"/opt/slurm-miso/bin/pip install -q --force-reinstall --no-deps {wheel.name}")

        on_each(machines, install)

    def install_pool(self, *options, settings=""):
        """As docs/install.md says, once the package is there."""
        install = "/opt/slurm-miso/bin/slurm-miso install"
        self.head.run(f"{install} --role controller --spool /shared/slurm-miso {' '.join(options)}")
        if "pool_ampere" in self.head.run("cat /opt/slurm-miso/lib/*/site-packages/slurm_miso/config.py"):
            settings += "\npool_ampere = true"  # for gpu1. The release has no such key.
        self.head.write(CONFIG, f"{settings}\n{self.head.run(f'cat {CONFIG}')}\n".encode())
        for node in self.gpu_nodes:
            self.head.copy_to(node, CONFIG)
        on_each(self.gpu_nodes, lambda node: node.run(f"{install} --role node"))
        assert "left as it is" not in self.head.run("slurm-miso install --edit-slurm")
        self.restart_slurm()
        self.head.run("slurm-miso install --edit-slurm && systemctl enable --now slurm-miso")
        wait_for(lambda: self.head.attempt("test -e /shared/slurm-miso/board.json").status == 0)

    def daemon_user(self):
        """Waits for the daemon's own command, since systemd starts every service as root and then changes user."""
        show = "ps -ww -o user= -o args= -p $(systemctl show -P MainPID slurm-miso)"
        wait_for(lambda: self.head.run(show).endswith("slurm_miso daemon"))
        return self.head.run(show).split()[0]

    def restart_slurm(self):
        """As docs/install.md says."""
        paths = [f"/etc/slurm/{name}" for name in _SHARED_FILES]

        def copy(machine):
            machine.run(f"rm -f {' '.join(paths[1:3])}")
            self.head.copy_to(machine, *paths)

        for machine in self.machines[1:]:
            copy(machine)
        self.head.run("systemctl stop slurmctld")
        on_each(self.machines[1:], lambda it: it.run("systemctl restart slurmd"))
        self.head.run("systemctl start slurmctld")
        self.wait_for_slurm()

    def wait_for_slurm(self):
        def have_all_registered():
            listed = self.head.attempt("sinfo -hN -o %t && scontrol show nodes | grep -o 'SlurmdStartTime=[^ ]*'")
            return listed.status == 0 and not any(mark in listed.output for mark in ("unk", "*", "None"))

        wait_for(have_all_registered)
        # slurmd's start brings a `node sync`, which systemd runs in the background.
        wait_for(lambda: not any("slurm-miso-sync" in it.run("systemctl list-jobs") for it in self.gpu_nodes))

    def node_states(self):
        return dict(map(str.split, self.head.run("sinfo -hN -o '%N %T'").splitlines()))

    def assert_no_node_is_out_of_service(self):
        states = {state.rstrip("-") for state in self.node_states().values()}  # "-": backfill has planned a job there
        assert states <= {"idle", "planned", "mixed", "allocated", "completing"}, self.head.run("sinfo -R")

    def drain_until_free_of(self, node, gres):
        self.head.run(f"scontrol update NodeName={node} State=DRAIN Reason=slurm-miso")
        wait_for(lambda: gres not in self.head.run(f"squeue -h -w {node} -t running,completing -O tres-per-node"))

    def doctor(self, machine, *options):
        checks = json.loads(machine.attempt(f"slurm-miso doctor --json {' '.join(options)} 2>/dev/null").output)[
            "checks"
        ]
        return {
            f"{it['status']} {it['check']}: {it['finding']}" for it in checks if it["status"] in ("failed", "warning")
        }

    def logs(self):
        commands = [
            (self.head, "squeue -t all -O jobid,name,state,reason,nodelist,restartcnt,tres-per-node:30; sinfo -R")
        ]
        commands += [(self.head, "journalctl -u slurm-miso -n 60 -o cat; tail -30 /var/log/slurm/slurmctld.log")]
        commands += [
            (it, "journalctl -t slurm-miso -n 20 -o cat; tail -20 /var/log/slurm/slurmd.log") for it in self.gpu_nodes
        ]
        commands += [
            (
                self.cpu1,
                "cd /srv/shared/slurm-miso && tail -n 99 jobs/*/instruction.json jobs/*/report.json | tail -n 60",
            )
        ]
        commands += [(self.cpu1, "tail -n 15 /srv/home/*/slurm-*.out | tail -n 100")]
        return "\n".join(f"--- {it.name}\n{it.attempt(command).output}" for it, command in commands)

    # The users

    def submit(self, script, options, user="alice"):
        return self.head.run(f"sbatch --parsable {options} --wrap {shlex.quote(script)}", user=user)

    def field(self, job, name):
        return self.head.run(f"squeue -h -t all -j {job} -O {name}:")

    def ended(self, job):
        return wait_for(lambda: (state := self.field(job, "State")) in OVER and state)

    def running_on(self, job):
        wait_for(lambda: self.field(job, "State") == "RUNNING")
        return self.machine(self.field(job, "NodeList"))

    def train(self, name, options="--gres=mig:7", *, is_flat=True, script="{}"):
        self.head.write("stepper.py", STEPPER.read_bytes(), user="alice")
        wrapper = f"slurm-miso run -- python3 stepper.py {name} {'--flat ' * is_flat}--step-s 0.5"
        job = self.submit(script.format(wrapper), options)
        return Training(self, job, name)


class Training:
    """One of alice's wrapped jobs. Its files are read on the NFS server, past any client's cache."""

    def __init__(self, cluster, job, name):
        self.cluster, self.job, self.name = cluster, job, name

    def steps(self):
        lines = self.cluster.cpu1.attempt(f"cat /srv/home/alice/{self.name}.steps 2>/dev/null").output.splitlines()
        return [int(line.split()[0]) for line in lines]

    def state(self):
        return json.loads(self.cluster.head.run(f"slurm-miso explain --json {self.job}"))["now"]["state"]

    def wait_for_progress(self):
        """Returns the machine that it runs on."""
        self.cluster.running_on(self.job)

        # Its node holds written lines back until the file is closed or flushed, so it is asked there.
        def count():
            node = self.cluster.running_on(self.job)
            return int(node.run(f"cat {self.name}.steps 2>/dev/null | wc -l", user="alice"))

        before = count()
        wait_for(lambda: count() > before + 3)
        return self.cluster.running_on(self.job)

    def wait_for_run(self, number):
        wait_for(lambda: int(self.cluster.field(self.job, "RestartCnt")) >= number)
        return self.wait_for_progress()

    def finish(self):
        self.cluster.running_on(self.job).run(f"touch {self.name}.stop", user="alice")
        assert self.cluster.ended(self.job) == "COMPLETED"
        steps = self.steps()
        assert steps and steps == list(range(len(steps)))


class OrdinaryJobs:
    """bob's jobs, which ask for no slice: long ones, and a stream of short ones."""

    def __init__(self, cluster, nodes=("cpu1", "gpu1", "gpu2")):
        self._cluster, self._long = cluster, []
        self.stream_to(*nodes)

    def stream_to(self, *nodes):
        """The stream is started anew, or it would first finish its round of the earlier nodes."""
        lines = [f"1 -w {it} --gres=gpu:1" if "gpu" in it else f"0 -w {it}" for it in nodes]
        head = self._cluster.head
        head.run("cat > /tmp/stream.new; mv /tmp/stream.new /tmp/stream", stdin="\n".join([*lines, ""]).encode())
        head.run("systemctl restart ordinary-stream || systemd-run -q --uid=bob --unit=ordinary-stream ordinary-stream")

    def start(self, node, gpus):
        options = f"-J ordinary -w {node} -D /tmp -o /dev/null --no-requeue" + f" --gres=gpu:{gpus}" * bool(gpus)
        job = self._cluster.submit(f"ordinary-job {gpus} /tmp/end-$SLURM_JOB_ID", options, "bob")
        self._cluster.running_on(job)
        self._long.append(job)
        return job

    def end(self, job):
        self._cluster.running_on(job).run(f"touch /tmp/end-{job}")
        self._long.remove(job)
        assert self._cluster.ended(job) == "COMPLETED"

    def assert_unharmed(self):
        listed = self._cluster.head.run("squeue -h -t all -n ordinary -O JobID,State,RestartCnt,ReqNodes")
        jobs = {job: (state, restarts) for job, state, restarts, _ in map(str.split, listed.splitlines())}
        assert all(jobs[job] == ("RUNNING", "0") for job in self._long), listed
        assert set(jobs.values()) <= {(state, "0") for state in ("PENDING", "RUNNING", "COMPLETING", "COMPLETED")}, (
            listed
        )
        return len(jobs)
