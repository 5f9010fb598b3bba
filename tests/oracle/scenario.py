"""Seeded stories of a node's queue. A story says what happens next, given what it sees, and knows nothing of MIG."""

import os
import pwd
import random
from dataclasses import dataclass

USERS = ["root", "daemon", "bin"] if os.geteuid() == 0 else [pwd.getpwuid(os.geteuid()).pw_name]
LEASE_USER = "sys" if os.geteuid() == 0 else USERS[0]
RANKS = "low", "mid", "high"
LIVE = "PENDING", "RUNNING"


@dataclass(frozen=True)
class Site:
    gpus: int  # on each node
    by_qos: bool  # QOS decide preemption and set limits, which needs slurmdbd; otherwise partitions decide

    def __str__(self):
        return f"{self.gpus} GPU a node, preemption by {'QOS' if self.by_qos else 'partition'}"


SITES = Site(1, False), Site(2, False), Site(1, True), Site(2, True)


def site_of(seed):
    return SITES[seed % len(SITES)]


@dataclass(frozen=True)
class Event:
    """A command. GRES stands for the request of a GPU, and {name} for the id of that job."""

    words: tuple[str, ...]
    user: str = USERS[0]
    submits: str = ""

    def __str__(self):
        return " ".join([f"{self.user}:", self.submits, *self.words])


class Story:
    """Each has a node, partitions and QOS of its own, so that several can share a Slurm.

    Limits end 20 minutes past an hour and reservations begin at 50 past, so a story's own minutes decide nothing.
    """

    def __init__(self, seed, node, length):
        self.seed, self.node, self.site, self._steps_left = seed, node, site_of(seed), length
        self._random = chance = random.Random(seed)
        self._tiers = chance.choice([(1, 1, 1), (1, 2, 3), (1, 2, 3), (1, 1, 2)])
        self._modes = [chance.choice(["off", "requeue", "requeue", "cancel"]) for _ in RANKS]
        self._limit = chance.choice(["MaxJobsPerUser=1", "GrpJobs=1", "MaxTRESPerUser=gres/gpu=1"])
        self._hours = chance.sample(range(length + 1), length + 1)
        self._jobs, self._held, self._with_deadline = [], set(), set()
        self._has_maintenance, self._reserved_for = False, None

    def partition_lines(self):
        for rank, tier, mode in zip(RANKS, self._tiers, self._modes, strict=True):
            preemption = "" if self.site.by_qos else f" PreemptMode={mode}"
            yield f"PartitionName={self.node}{rank} Nodes={self.node} PriorityTier={tier}{preemption}"

    def qos_commands(self):
        """A QOS that preempts also ranks higher. Otherwise Slurm's order depends on the other jobs in its queue."""
        low, mid, high = (f"{self.node}{rank}" for rank in RANKS)
        yield f"add qos {low} Priority=1 PreemptMode={'cancel' if self._modes[0] == 'cancel' else 'requeue'}"
        yield f"add qos {mid} Priority=2 {self._limit}"
        yield f"add qos {high} Priority=3 Preempt={low}"

    def next_event(self, states):
        """None once the story is over. After its steps, it ends the running jobs one by one."""
        running, pending = ([name for name in self._jobs if states.get(name) == it] for it in reversed(LIVE))
        self._steps_left -= 1
        if self._steps_left < 0:
            return self._end(running) if running else None
        choices = [
            (10 if len(pending) < 4 else 2, lambda: self._submit([*running, *pending])),
            (2 * len(pending) * bool(running), lambda: self._end(running)),
            (1 * bool(pending), lambda: self._hold_or_release(pending)),
            (2 * bool(self._held), lambda: self._hold_or_release(sorted(self._held))),
            (1 * bool(pending), lambda: self._renice(pending)),
            (2 * any(name in self._with_deadline for name in pending), lambda: self._pass_deadline(pending)),
            (1.2, self._plan_or_cancel_maintenance),
            (0.6 * (not self._reserved_for), self._reserve),
        ]
        return self._random.choices([it for _, it in choices], [weight for weight, _ in choices])[0]()

    def _submit(self, live):
        chance, name = self._random, f"j{len(self._jobs)}"
        user, rank = chance.choice(USERS), chance.choice(RANKS)
        # On several GPUs, a MIG job stands in Slurm's queue for only one of them: see docs/slurm-rules.md.
        is_mixed = self.site.gpus == 1
        # No set of jobs fills the 64 CPUs exactly, since a lease needs one too.
        words = [
            f"--partition={self.node}{rank}",
            f"--time={60 * self._hours.pop() + 20}",
            f"--nice={chance.choice([0, 0, 10, 3000, 8000])}",
            *([] if is_mixed and chance.random() < 0.35 else ["GRES"]),
            chance.choice(["-c3", "-c23", "-c39", "-c59", "--mem=200G"] if is_mixed else ["-c3", "-c23"]),
            *[f"--qos={self.node}{rank}"] * self.site.by_qos,
        ]
        if chance.random() < 0.1:
            words.append("--hold")
            self._held.add(name)
        if live and chance.random() < 0.2:
            words.append(f"--dependency={chance.choice(['afterok', 'afterany'])}:{{{chance.choice(live)}}}")
        if chance.random() < 0.2:
            words.append("--deadline=now+2days")
            self._with_deadline.add(name)
        if user == self._reserved_for and chance.random() < 0.7:
            words.append(f"--reservation={self.node}own")
        self._jobs.append(name)
        return Event(("sbatch", *words), user, name)

    def _end(self, running):
        how = self._random.choice([("--batch", "--signal=USR1")] * 3 + [("--batch", "--signal=USR2"), ()])
        return Event(("scancel", *how, f"{{{self._random.choice(running)}}}"))

    def _hold_or_release(self, names):
        name = self._random.choice(names)
        self._held ^= {name}
        return Event(("scontrol", "hold" if name in self._held else "release", f"{{{name}}}"))

    def _renice(self, pending):
        nice = self._random.choice([0, 5000, 9000])
        return Event(("scontrol", "update", f"JobId={{{self._random.choice(pending)}}}", f"Nice={nice}"))

    def _pass_deadline(self, pending):
        name = self._random.choice([name for name in pending if name in self._with_deadline])
        self._with_deadline.remove(name)
        return Event(("scontrol", "update", f"JobId={{{name}}}", "TimeLimit=3-0"))

    def _plan_or_cancel_maintenance(self):
        name, self._has_maintenance = f"ReservationName={self.node}maint", not self._has_maintenance
        if not self._has_maintenance:
            return Event(("scontrol", "delete", name))
        start = f"StartTime=now+{60 * self._random.randrange(2, 12) + 50}minutes"
        terms = start, "Duration=240", f"Nodes={self.node}", f"Users={USERS[0]}", "Flags=maint,ignore_jobs"
        return Event(("scontrol", "create", "reservation", name, *terms))

    def _reserve(self):
        self._reserved_for = self._random.choice(USERS)
        flags = self._random.choice(["ignore_jobs", "ignore_jobs,magnetic"])
        users = ",".join({self._reserved_for: None, LEASE_USER: None})  # as docs/slurm-rules.md asks
        terms = "StartTime=now", "Duration=5-0", f"Nodes={self.node}", f"Users={users}", f"Flags={flags}"
        return Event(("scontrol", "create", "reservation", f"ReservationName={self.node}own", *terms))
