"""Models of Slurm as it was measured, of a node, and of a program under the wrapper's real rules."""

from dataclasses import dataclass, replace

from slurm_miso import catalogue
from slurm_miso.model.cluster import Cluster, SlurmJob, SlurmNode, State, mig_type_of, names_another_gpu
from slurm_miso.model.geometry import Place
from slurm_miso.model.messages import (
    GpuReport,
    HookState,
    NodeReport,
    Phase,
    Report,
    SliceFailure,
    SliceReport,
    SliceState,
)
from slurm_miso.model.pool_listing import PoolListing
from slurm_miso.model.ticket import Ticket, rebuilt_ticket
from slurm_miso.wrapper import protocol
from slurm_miso.wrapper.protocol import Effect, Exit

A100 = catalogue.gpu_model("A100-40GB")
STARTUP_S, REQUEUE_DELAY_S = 1.0, 121
NODE = SlurmNode(
    "n", cpus=64, free_cpus=64, free_ram_mib=10**5, partitions=frozenset("p"), mig_types=frozenset({"g0", "g1"})
)


class Broken(AssertionError):
    """A promise is."""


def promise(holds, text):
    if not holds:
        raise Broken(text)


@dataclass
class Job:
    """Slurm's record, and the truth about its work, in seconds on a whole GPU."""

    record: SlurmJob
    work_s: float
    least_compute: int
    saves: bool
    needs_mib: int = 0
    lies: bool = False
    done_s: float = 0.0
    checkpoint_s: float = 0.0
    used_s: float = 0.0
    killed_s: float = -1.0
    has_had_prolog: bool = False
    comes_back: bool = False
    delayed: bool = False  # by something other than our sizing and our restarts
    wrapper: "Wrapper | None" = None
    outcome: str = ""
    true_ticket: Ticket | None = None  # the last that Slurm accepted, even if it is not in AdminComment

    @property
    def opted_in(self):
        return self.saves and self.record.requeue

    def edit(self, **facts):
        self.record = replace(self.record, **facts)


class Wrapper:
    """The real state machine, around a program that takes its time to start and to save."""

    def __init__(self, site, job, place):
        self.site, self.job, self.profile = site, job, A100.profile(place.profile)
        self.state, self.sequence, self.has_saved = protocol.WrapperState(), 0, False
        self.waiting_since_s, self.has_parked, self.stalled_s = None, False, 0.0
        self._start()

    def _start(self):
        self.job.done_s, self.is_alive, self.is_asked = self.job.checkpoint_s, True, False
        self.ready_s = self.site.now_s + STARTUP_S

    @property
    def can_save(self):
        return self.job.saves and self.site.now_s >= self.ready_s

    def report(self):
        state, job, self.sequence = self.state, self.job, self.sequence + 1
        facts = {"can_save": self.can_save, "batches": int(job.done_s * 10), "total": int(job.work_s * 10)}
        facts["stalled_s"] = self.stalled_s
        return Report(job.record.run, self.sequence, state.phase, state.move, state.answered, **facts)

    def work(self, seconds):
        job = self.job
        if not self.is_alive or self.site.now_s < self.ready_s:
            if self.has_saved:
                self.stalled_s += seconds
            return
        if self.profile.memory_mib < job.needs_mib:
            self.exit(Exit.OUT_OF_MEMORY)
            return
        job.done_s += seconds * A100.share(self.profile)
        if job.done_s >= job.work_s:
            self.exit(Exit.OTHER)

    def save(self):
        self.job.checkpoint_s, self.has_saved = self.job.done_s, True
        self.exit(Exit.SAVED)

    def exit(self, how):
        self.is_alive, self.how, self.waiting_since_s = False, how, self.site.now_s
        self._take(protocol.on_exit(self.state, how, now_s=self.site.now_s))

    def look(self, instruction):
        if instruction and instruction.run == self.job.record.run:
            self._take(protocol.on_instruction(self.state, instruction, can_save=self.can_save, now_s=self.site.now_s))
        self._take(protocol.on_tick(self.state, can_save=self.can_save, now_s=self.site.now_s))

    def fail_to_save(self):
        self.is_asked = False
        self._take(protocol.on_cannot_save(self.state))

    def _take(self, step):
        (self.state, effect), job = step, self.job
        if effect is Effect.ASK:
            promise(
                job.opted_in or self.state.interrupted, f"P2: job {job.record.id} did not opt in, and was signalled"
            )
            self.is_asked = True
        elif effect is Effect.CANCEL:
            self.is_asked = False
        elif effect is Effect.RESTART:
            promise(not self.is_alive, f"P1: job {job.record.id} runs twice at once")
            promise(not self.has_parked, f"P1: job {job.record.id} began again after it had parked")
            self._start()
        elif effect is Effect.PARK:
            self.has_parked = True
        elif effect is Effect.REQUEUE:
            self.site.requeue_by_us(job)
        elif effect is Effect.FINISH:
            is_done = job.done_s >= job.work_s
            promise(is_done or job.delayed, f"P1: job {job.record.id} was finished early")
            self.site.end(job, "COMPLETED" if is_done else "FAILED")


class Site:
    def __init__(self, gpus):
        self.copies = {}
        self.now_s, self.gpus, self.gate_is_shut = 1000.0, gpus, True
        self.jobs, self.slices, self.failures = {}, {}, ()
        self.has_had_faults = False
        self.node_report, self.resizes = self.look_at_node(), 0
        self.admissions_are_sure = True  # nothing has happened that the daemon could not know of when it admitted

    def cluster(self):
        jobs = (replace(job.record, used_s=int(job.used_s)) for job in self.jobs.values())
        return Cluster(self.now_s, tuple(jobs), {"n": NODE}, {}, 1e12 if self.gate_is_shut else None)

    def listing(self):
        return PoolListing()

    def read_ticket_copy(self, name):
        return self.copies.get(name)

    def write_ticket_copy(self, name, copy):
        self.copies[name] = copy

    def look_at_node(self):
        gpus = (
            GpuReport(gpu, A100, tuple(it for place, it in self.slices.items() if place.gpu == gpu))
            for gpu in range(self.gpus)
        )
        return NodeReport("n", 0, tuple(gpus), self.failures, hooks=HookState.PLUGIN)

    def update(self, update):
        job = self.jobs.get(update.job.id)
        if not job or (update.node and job.record.state is not State.PENDING):
            return  # Slurm refuses
        edits = {"ticket": update.ticket, "gated": update.gated, "limit_s": update.limit_s, "nice": update.nice}
        job.edit(**{name: value for name, value in edits.items() if value is not None})
        if update.compute:
            job.edit(compute=update.compute, mig_type=update.mig_type)
        if update.ticket:
            job.true_ticket = update.ticket
            job.edit(ticket_in_comment=update.in_comment)
            if not update.in_comment:
                job.edit(ticket=rebuilt_ticket(1, job.record.submitted_s, ""))
        if update.start_now:
            job.edit(eligible_s=int(self.now_s))

    def requeue_if_unchanged(self, seen):
        job = self.jobs.get(seen.id)
        if job and (job.record.state, job.record.run) == (State.RUNNING, seen.run):
            promise(job.record.gated, f"P3: job {seen.id} was requeued with the gate open behind it")
            self.requeue_by_us(job)

    def requeue_by_us(self, job):
        name, wrapper = job.record.id, job.wrapper
        if not job.lies:
            promise(job.record.requeue, f"P2: job {name} did not opt in, and was requeued")
            is_safe = wrapper and not wrapper.is_alive and (job.checkpoint_s == job.done_s or job.needs_mib)
            promise(is_safe, f"P1: job {name} was requeued with work that it had not saved")
        promise(job.record.gated or self.has_had_faults, f"P3: job {name} was requeued with the gate open behind it")
        self.resizes += 1
        self.requeue(job)

    def requeue(self, job):
        if job.record.state in (State.RUNNING, State.PAUSED) and job.record.requeue:
            job.wrapper, job.comes_back, job.killed_s, job.used_s = None, True, self.now_s, 0.0
            at_s = int(self.now_s)
            job.edit(
                state=State.COMPLETING, run=job.record.run + 1, submitted_s=at_s, eligible_s=at_s + REQUEUE_DELAY_S
            )

    def end(self, job, outcome):
        job.wrapper, job.outcome, job.comes_back = None, outcome, False
        job.edit(state=State.COMPLETING)

    def schedule(self, job):
        record = job.record
        if (record.gated and self.gate_is_shut) or record.stopped_by or record.eligible_s > self.now_s:
            return
        promise(int(self.now_s) > int(job.killed_s), f"P1: job {record.id} is lost: its credential was revoked")
        job.has_had_prolog = False
        job.edit(state=State.RUNNING)

    def prolog(self, job, *, driver_fails):
        record, job.has_had_prolog = job.record, True
        ticket = record.ticket if record.ticket_in_comment else self.copies[record.id].ticket_at_start(record.uid)
        place = ticket.place_in(record.run)
        if place and names_another_gpu(f"mig:{record.mig_type}:{record.compute}", place.gpu):
            place = None
        if place and not driver_fails and self.cut(place, SliceState.READY, record.id, record.run):
            has = A100.profile(place.profile).compute
            promise(has >= job.least_compute, f"P4: job {record.id} got less than it asked for")
            promise(record.mig_type == mig_type_of(place.gpu), f"P4: job {record.id} may not open its slice's GPU")
            job.wrapper = Wrapper(self, job, place)
            if self.copies[record.id].ticket_at_start(0) == replace(ticket, note=""):
                job.edit(ticket=rebuilt_ticket(1, record.submitted_s, ""), ticket_in_comment=False)
            return
        why = "P4: job {} was admitted to slots that are taken" if place else "P3: job {} started, unadmitted"
        promise(driver_fails or not self.admissions_are_sure, why.format(record.id))
        self.failures = (SliceFailure(record.id, record.run, place and place.gpu, "no slice"),)
        job.edit(gated=True)
        self.requeue(job) if record.requeue else self.end(job, "NO SLICE")

    def cut(self, place: Place, state, job_id=None, run=None):
        profile = A100.profile(place.profile)
        if any(at.gpu == place.gpu and it.mask & profile.mask(place.start) for at, it in self.slices.items()):
            return False
        self.slices[place] = SliceReport(place.profile, place.start, profile.slots, state, job_id, run)
        return True

    def epilog(self, job, *, is_held):
        for place, found in list(self.slices.items()):
            if found.job_id == job.record.id and found.state is SliceState.READY:
                del self.slices[place]
                if is_held:
                    self.admissions_are_sure = False
                    self.cut(place, SliceState.STUCK, found.job_id, found.run)
        if job.comes_back:
            job.edit(state=State.PENDING)
        else:
            del self.jobs[job.record.id]

    def run_for(self, job, seconds):
        job.used_s += seconds
        if job.record.limit_s and job.used_s > job.record.limit_s:
            promise(job.delayed, f"P6: job {job.record.id} timed out, though it asked for enough")
            self.end(job, "TIMEOUT")
        elif job.wrapper:
            job.wrapper.work(seconds)

    def check_waiting(self, job, most_s):
        wrapper = job.wrapper
        if wrapper and wrapper.state.phase is Phase.SAVED:
            promise(self.now_s - wrapper.waiting_since_s < most_s, f"P5: job {job.record.id} waits for the daemon")
