"""Plays stories on a real Slurm, in step with each other, and records the queue each time that it has settled."""

import pwd
import re
import shutil
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from slurm_miso.sandbox import control
from slurm_miso.sandbox.layout import Shape
from tests.helpers import WAIT_S, Cluster, text_of
from tests.oracle.scenario import LEASE_USER, RANKS, USERS, Story

REFERENCE = "plain"
SIDES = {
    REFERENCE: ("gpu:1", {"plain": True, "pool": True}),
    "dedicated": ("mig:7", {"settings": {"order": "slurm"}, "pool": True}),
    "pool": ("mig:7", {"settings": {"order": "slurm", "lease_user": LEASE_USER}, "pool": True}),
}
_SCRIPT = """#!/bin/bash
trap 'kill $!; exit 0' USR1
trap 'kill $!; exit 1' USR2
sleep 3600 &
touch "$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}.began"
wait
"""
_SLURM_LINES = (
    "SchedulerParameters=batch_sched_delay=0,sched_min_interval=100000,default_queue_depth=100000,"
    "sched_interval=1,bf_interval=1,bf_window=20000",
    *("PriorityType=priority/multifactor", "PriorityWeightAge=0", "PriorityWeightFairshare=0"),
    *("PriorityWeightPartition=10000", "PriorityWeightQOS=90000", "PreemptMode=REQUEUE"),
)
_PASSES = 2  # of Slurm's backfill scheduler, with no change to the queue
_PURGE_S = 70  # Slurm may look at a gated job's deadline only once a minute
_IDLE_S = 3.0  # it makes no pass while it has nothing to do


@dataclass
class Record:
    """What happened in one story: each event, and the state and restart count of every job after it."""

    events: list[str] = field(default_factory=list)
    queues: list[dict[str, tuple[str, int]]] = field(default_factory=list)
    details: str = ""  # of the moment at which it first differed from the reference


@contextmanager
def _cluster_for(stories, side):
    site = stories[0].site
    lines = [*_SLURM_LINES, f"PreemptType=preempt/{'qos' if site.by_qos else 'partition_prio'}"]
    lines += [line for story in stories for line in story.partition_lines()]
    lines += [f"AccountingStorageTRES=gres/gpu{',gres/mig' * (side != REFERENCE)}"] * site.by_qos
    shape = Shape(len(stories), site.gpus, accounting=site.by_qos, slurm_lines=tuple(lines), **SIDES[side][1])
    shape = replace(shape, dedicated=site.gpus * (side == "dedicated"))
    directory = Path(tempfile.mkdtemp(prefix="miso-oracle-", dir="/tmp"))
    directory.chmod(0o1777)
    try:
        with control.running(shape) as layout:
            cluster = Cluster(layout, directory)
            for command in _accounts(stories) if site.by_qos else ():
                cluster.run("sacctmgr", "--immediate", *command.split())
            yield cluster
    finally:
        shutil.rmtree(directory)


def _accounts(stories):
    yield from (command for story in stories for command in story.qos_commands())
    users = list(dict.fromkeys([*USERS, LEASE_USER]))
    yield from (f"add user {user} account=main" for user in users[1:])
    yield f"modify user {','.join(users)} set qos+={','.join(it.node + rank for it in stories for rank in RANKS)}"


def _awaits_deadline(queues, expected):
    late = (
        (node, name) for node, queue in expected.items() for name, (state, _) in queue.items() if state == "DEADLINE"
    )
    return any(queues[node].get(name, [""])[0] == "PENDING" for node, name in late)


class _Player:
    def __init__(self, cluster, gres):
        self._cluster, self._gres = cluster, gres
        self._ids = {}  # by node, then by the job's name
        self._resumed = {}

    def act(self, story, event):
        """A command that Slurm refuses is part of the story too."""
        ids, uid = self._ids.setdefault(story.node, {}), pwd.getpwnam(event.user).pw_uid
        words = [f"--gres={self._gres}" if word == "GRES" else word.format_map(ids) for word in event.words]
        words += ["--parsable", "--output=/dev/null", f"--job-name={event.submits}"] * bool(event.submits)
        done = self._cluster.run(*words, input=_SCRIPT, check=False, user=uid if len(USERS) > 1 else None)
        if event.submits and not done.returncode:
            ids[event.submits] = done.stdout.strip()
        return f"{event}{' (refused)' * bool(done.returncode)}"

    def settled(self, expected):
        """The queue of each node, once nothing is starting or ending, and Slurm has found nothing more to start.

        The daemon is given longer while a queue is not yet the expected one.
        """
        began_s, last = time.monotonic(), None
        while True:
            queues, is_changing = self._queues()
            now_s, passes = time.monotonic(), self._backfill_passes()
            if queues != last or is_changing:
                last, changed_s, changed_at_pass = queues, now_s, passes
            is_quiet = passes >= changed_at_pass + _PASSES or now_s > changed_s + _IDLE_S
            is_expected = all(queues.get(node, {}) == queue for node, queue in expected.items())
            patience_s = _PURGE_S if _awaits_deadline(queues, expected) else 4 * _IDLE_S
            if (is_quiet and is_expected) or now_s > changed_s + patience_s or now_s > began_s + WAIT_S:
                return queues
            time.sleep(0.25)

    def _queues(self):
        listing = self._cluster.run("squeue", "-hatall", "-OJobID:|,State:|,RestartCnt:|,Reason:").stdout
        listing = listing.replace("|PREEMPTED|", "|CANCELLED|")  # only Slurm can give a job the first
        rows = {job_id: rest for job_id, *rest in (line.split("|", 3) for line in listing.splitlines())}
        queues, is_changing = {}, any(state == "COMPLETING" for state, _, _ in rows.values())
        for node, ids in self._ids.items():
            queues[node] = {name: (rows[job_id][0], int(rows[job_id][1])) for name, job_id in ids.items()}
            for job_id in ids.values():
                state, run, _ = rows[job_id]
                is_changing |= state == "RUNNING" and not (self._cluster.directory / f"{job_id}.{run}.began").exists()
                if state == "PENDING" and self._resumed.get(job_id, "0") != run:
                    self._resumed[job_id], is_changing = run, True
                    self._end_requeue_delay(job_id)
        return queues, is_changing

    def _end_requeue_delay(self, job_id):
        """Slurm holds a preempted job back for two minutes, and slurm-miso does not."""
        if self._gres.startswith("gpu") or "mig" not in self._cluster.field(job_id, "tres-per-node"):
            self._cluster.run("scontrol", "update", f"JobId={job_id}", "StartTime=now+1")

    def _backfill_passes(self):
        return int(re.findall(r"Total cycles: *(\d+)", self._cluster.run("sdiag").stdout)[1])

    def details(self, story):
        ids = self._ids[story.node].values()
        fields = "JobID:5,Name:5,Partition:8,State:10,PriorityLong:7,TimeLimit:11,Reason:30,admin_comment:130"
        partitions = ",".join(story.node + rank for rank in RANKS)
        queue = self._cluster.run("squeue", "-p", partitions, "-O", fields).stdout
        log = text_of(self._cluster.layout.logs / "daemon.out").splitlines()
        lines = [line for line in log if re.search(rf"job ({'|'.join(ids)}):|Traceback|Error|refused", line)]
        log = text_of(self._cluster.layout.logs / "slurmctld.log").splitlines()
        slurms = [line for line in log if re.search(rf"JobId=({'|'.join(ids)})\b", line)]
        return "\n".join([queue, *lines[-12:], *(line for line in slurms if "preempt" in line)])


def play(seeds, side, length, reference=None):
    """A record for each seed. All must be of one site. A story stops where it departs from the reference."""
    stories = [Story(seed, f"n{number}", length) for number, seed in enumerate(seeds, 1)]
    records = {story.seed: Record() for story in stories}
    with _cluster_for(stories, side) as cluster:
        player, queues = _Player(cluster, SIDES[side][0]), {}
        while stories:
            states = {node: {name: state for name, (state, _) in queue.items()} for node, queue in queues.items()}
            acting = [(story, event) for story in stories if (event := story.next_event(states.get(story.node, {})))]
            stories = [story for story, _ in acting]
            for story, event in acting:
                records[story.seed].events.append(player.act(story, event))
            expected = {it.node: reference[it.seed].queues[len(records[it.seed].queues)] for it in stories if reference}
            queues = player.settled(expected)
            for story in list(stories):
                records[story.seed].queues.append(queues[story.node])
                if reference and queues[story.node] != expected[story.node]:
                    records[story.seed].details = player.details(story)
                    stories.remove(story)
    return records


def difference(expected, found):
    """The story up to the first event after which the queues differ. Empty if they never do."""
    lines = []
    for event, theirs, own_event, ours in zip(
        expected.events, expected.queues, found.events, found.queues, strict=False
    ):
        lines.append(f"{event}  => running: {' '.join(name for name, it in theirs.items() if it[0] == 'RUNNING')}")
        if (event, theirs) != (own_event, ours):
            names = sorted(name for name in theirs.keys() | ours.keys() if theirs.get(name) != ours.get(name))
            lines += [f"{name}: {theirs.get(name)} with gpu:1, and {ours.get(name)} with mig:7" for name in names]
            return "\n".join([*lines, own_event, found.details])
    return "" if len(expected.events) == len(found.events) else "the stories are of different lengths"
