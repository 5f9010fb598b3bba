"""One seeded schedule: the real `reconcile` and ledger on a modelled site, with faults, and then without."""

import random
from dataclasses import replace

from slurm_miso.config import Config
from slurm_miso.daemon.control import reconcile
from slurm_miso.daemon.control.tick import TickInput
from slurm_miso.daemon.store import LedgerStore
from slurm_miso.daemon.ticket_keeper import TicketKeeper
from slurm_miso.model.actions import Requeue, SendInstruction, ShutGate, Update
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.geometry import Place
from slurm_miso.model.ledger import Ledger
from slurm_miso.model.messages import Phase, Report, SliceState, Verb
from slurm_miso.model.plan import Change, Plan, Rules
from slurm_miso.model.ticket import Ticket
from slurm_miso.policies import make_policy
from slurm_miso.policies.speed.estimator import Prior
from slurm_miso.simulator.traces.profiles import miso_curves
from slurm_miso.wrapper import protocol
from tests.protocol.site import A100, Job, Site, promise

PRIOR = Prior(miso_curves().values())
FAULTY_S, CALM_S = 40, 3000
TIMERS = {"save_timeout_s": 6, "start_timeout_s": 8, "retry_s": 3, "restart_cost_s": 3}
# The chance of each, at each point where it can happen. A schedule has a random part of them.
FAULTS = {
    "daemon crashes": 0.03,
    "daemon is down for long": 0.4,
    "updates are refused": 0.05,
    "ledger is lost": 0.3,
    "call is dropped": 0.1,
    "call lands late": 0.1,
    "call is repeated": 0.1,
    "write is dropped": 0.15,
    "write lands late": 0.15,
    "read fails": 0.1,
    "party stalls": 0.02,
    "save fails": 0.1,
    "driver fails": 0.1,
    "slice is held": 0.1,
    "foreign slice": 0.02,
    "gate is deleted": 0.01,
    "node reboots": 0.005,
    "owner cancels": 0.003,
    "owner requeues": 0.01,
    "owner holds": 0.02,
    "owner suspends": 0.01,
    "owner signals": 0.01,
    "wrapper is killed": 0.003,
    "job lies": 0.25,
}
HARMLESS_TO_TIME = {"call is repeated", "save fails", "driver fails", "owner holds", "foreign slice"}
PLACES = [(profile, start) for profile in A100.profiles for start in profile.starts]


class Restless:
    """Lays a GPU out at random, far more often than would pay, within the rules that every policy keeps."""

    def __init__(self, schedule):
        self._schedule, self._random = schedule, schedule.random

    def plan(self, snapshot, memory):
        gpu, shuffles = self._random.choice(snapshot.gpus), self._schedule.is_faulty and self._random.random() < 0.4
        here = [job for job in snapshot.jobs if job.place and job.place.gpu == gpu.index]
        free = [job for job in here if job.movable and shuffles] + [job for job in snapshot.jobs if not job.place]
        taken, changes = gpu.blocked, []
        for job in here:
            taken |= 0 if job in free else A100.profile(job.place.profile).mask(job.place.start)
        for job in self._random.sample(free, len(free)) if gpu.open else ():
            options = [it for it in PLACES if not it[0].mask(it[1]) & taken and job.floor.admits(A100, it[0])]
            place = None
            if options:
                profile, start = self._random.choice(options) if self._schedule.is_faulty else options[-1]
                place, taken = Place("n", gpu.index, profile.name, start), taken | profile.mask(start)
            changes += [Change(job.id, place, "chance")] * (place != job.place)
        return Plan(tuple(changes))


class Schedule:
    faults, site_kind, gpu_table = FAULTS, Site, "gpus"

    def __init__(self, seed, ledger_path, log=None):
        self.random, self._path, self._log = random.Random(seed), ledger_path, log
        share = self.random.choice([0, 0.1, 0.3, 1])
        self._faults = {name: chance for name, chance in self.faults.items() if self.random.random() < share}
        self.site, self.is_faulty = self.site_kind(self.random.choice([1, 1, 2])), True
        self._tickets = TicketKeeper(self.site)
        self._config = Config("/", **{self.gpu_table: {"n": list(range(self.site.gpus))}}, **TIMERS)
        is_real = self.random.random() < 0.1
        self._policy = make_policy("adaptive", Rules(horizon_s=30), PRIOR) if is_real else Restless(self)
        self._ledger, self._actions, self._late_calls, self._late_writes = Ledger(), [], [], {}
        self._reports, self._instructions, self._stalled_until_s = {}, {}, {}
        self.jobs, self._has_ticked = [], False
        self.jobs = [self._job(number) for number in range(self.random.randint(2, 4))]

    def _job(self, number):
        pick, now_s = self.random, int(self.site.now_s)
        ask, saves, work_s = pick.choice(["any", "1", "2", "3"]), pick.random() < 0.85, pick.uniform(3, 25)
        timed = ask == "any" and pick.random() < 0.7
        ticket = Ticket(
            ask, now_s, wrapped=saves, timed=timed, similar_digest=f"kind{number % 2}", exact_digest=str(number)
        )
        ticket = replace(ticket, programs=int(saves))
        facts = {"requeue": pick.random() < 0.9, "limit_s": 60 if timed else None, "eligible_s": now_s}
        name = f"9_{number}" if number > 1 else str(number)
        record = SlurmJob(name, ticket, partitions=("p",), submitted_s=now_s, **facts)
        job = Job(record, 35 if timed else work_s, int(ask) if ask.isdecimal() else 1, saves)
        job.needs_mib = 15_000 * (saves and record.requeue and pick.random() < 0.1)
        job.lies = self._happens("job lies")
        job.delayed = job.lies
        return job

    def _happens(self, fault):
        if not (self.is_faulty and fault in self._faults and self.random.random() < self._faults[fault]):
            return False
        self._note(fault)
        self.site.has_had_faults = True
        for job in self.jobs if fault not in HARMLESS_TO_TIME else ():
            job.delayed |= bool(job.record.limit_s or job.needs_mib)
        return True

    def _note(self, text):
        if self._log is not None:
            self._log.append(f"{self.site.now_s:8.2f} {text}")

    def run(self):
        site, coming, began_s = self.site, list(self.jobs), self.site.now_s
        while coming or self._has_work():
            if self.is_faulty and site.now_s > began_s + FAULTY_S:
                self._calm_down()
            promise(site.now_s < began_s + CALM_S, f"P7: jobs {list(site.jobs)} or slices are left with no faults")
            if coming and self.random.random() < 0.3:
                site.jobs[coming[0].record.id] = coming[0]
                coming.pop(0)
            seconds = self.random.choice([0.02, 0.3, 1.0] if self.is_faulty else [0.3, 1.0, 2.0])
            site.now_s += seconds
            for job in [job for job in site.jobs.values() if job.record.state is State.RUNNING]:
                site.run_for(job, seconds)
            self._meddle()
            parties = [(self._daemon, None)] * 2 + [(self._act_for, job) for job in site.jobs.values()] * 2
            self._has_ticked = False
            for act, job in self.random.sample(parties, len(parties)):
                if not self._is_stalled(job.record.id if job else "daemon"):
                    act(job)
        return self

    def _has_work(self):
        return self.site.jobs or self.site.slices

    def _is_stalled(self, party, fault="party stalls"):
        if self._happens(fault):
            self._stalled_until_s[party] = self.site.now_s + self.random.uniform(1, 15)
        return self.site.now_s < self._stalled_until_s.get(party, 0)

    def _calm_down(self):
        self.is_faulty = False
        for job in self.site.jobs.values():
            job.edit(stopped_by="", state=State.RUNNING if job.record.state is State.PAUSED else job.record.state)

    def _meddle(self):
        site = self.site
        for name, (due_s, write) in list(self._late_writes.items()):
            if due_s <= site.now_s:
                write()
                del self._late_writes[name]
        if self._happens("gate is deleted"):
            site.gate_is_shut = site.admissions_are_sure = False
        if self._happens("foreign slice"):
            profile, start = self.random.choice(PLACES)
            site.admissions_are_sure = False
            site.cut(Place("n", 0, profile.name, start), SliceState.FOREIGN)
        if self._happens("node reboots"):
            self._reboot()
        if self.random.random() < 0.1:  # node sync
            site.slices = {at: it for at, it in site.slices.items() if it.state is SliceState.READY or self.is_faulty}
            self._publish_node()

    def _reboot(self):
        self.site.slices.clear()
        for job in [job for job in self.site.jobs.values() if job.record.state in (State.RUNNING, State.PAUSED)]:
            self._requeue_from_outside(job) if job.record.requeue else self.site.end(job, "NODE_FAIL")

    def _requeue_from_outside(self, job):
        self.site.admissions_are_sure &= job.record.gated
        self.site.requeue(job)

    def _write(self, name, write):
        """Each file has one writer, so its versions can be late or missing, but never out of order."""
        if name in self._late_writes:
            self._late_writes[name] = self._late_writes[name][0], write
        elif self._happens("write lands late"):
            self._late_writes[name] = self.site.now_s + self.random.uniform(0, 30), write
        elif not self._happens("write is dropped"):
            write()

    def _publish_node(self):
        report = self.site.look_at_node()
        self._write("node", lambda: setattr(self.site, "node_report", report))

    def _act_for(self, job):
        site, record = self.site, job.record
        if record.id not in site.jobs:
            return
        if record.state is State.COMPLETING:
            if self.random.random() < 0.6:
                site.epilog(job, is_held=self._happens("slice is held"))
                self._publish_node()
        elif self._happens("owner cancels") or (job.lies and not self.is_faulty):
            site.end(job, "CANCELLED")
        elif record.state is State.PENDING:
            if self._happens("owner holds"):
                job.edit(stopped_by="" if record.stopped_by else "JobHeldUser")
            site.schedule(job)
        elif record.state is State.PAUSED:
            job.edit(state=State.RUNNING if self.random.random() < 0.1 else State.PAUSED)
        elif not job.has_had_prolog:
            site.prolog(job, driver_fails=self._happens("driver fails"))
            self._publish_node()
        elif self._happens("owner requeues"):
            self._requeue_from_outside(job)
        elif self._happens("owner suspends"):
            job.edit(state=State.PAUSED)
        elif self._happens("wrapper is killed"):
            site.end(job, "FAILED")
        else:
            self._wrapper(job, job.wrapper)

    def _wrapper(self, job, wrapper):
        name = job.record.id
        if self._happens("owner signals"):
            wrapper.state = protocol.on_interrupt(wrapper.state)
        if wrapper.is_alive and wrapper.is_asked and self.random.random() < 0.5:
            wrapper.fail_to_save() if self._happens("save fails") else wrapper.save()
        wrapper.look(None if job.lies or self._happens("read fails") else self._instructions.get(name))
        self.site.check_waiting(job, protocol.ANSWER_WAIT_S + 4 * TIMERS["save_timeout_s"])
        if job.wrapper and (job.saves or job.lies):
            report = self._lie(job) if job.lies else wrapper.report()
            self._write(f"report {name}", lambda: self._reports.__setitem__(name, report))

    def _lie(self, job):
        pick, instruction = self.random.choice, self._instructions.get(job.record.id)
        moves = [0, 10**15, instruction.move if instruction else 1]
        numbers = {
            "move": pick(moves),
            "answered": pick(moves),
            "batches": pick([0, 10**15]),
            "total": pick([1, 10**15]),
        }
        speed = {"rate": pick([1e-9, 1e9]), "rate_s": 1e9, "startup_s": pick([0, 1e9]), "peak_mib": pick([1, 10**15])}
        return Report(job.record.run, 0, pick(list(Phase)), can_save=True, **numbers, **speed)

    def _daemon(self, _):
        if not self._actions and not self._has_ticked:
            self._has_ticked = True
            self._decide()
        while self._actions:
            if self._happens("daemon crashes"):
                self._crash()
                return
            self._apply(self._actions.pop(0))
            if self.random.random() < 0.2:
                return
        if self._happens("daemon crashes"):
            self._crash()

    def _decide(self):
        self._answer_late_calls()
        cluster = self.site.cluster()
        cluster = replace(cluster, jobs=self._tickets.restore(cluster.jobs))
        for job in (job for job in cluster.jobs if not self.site.jobs[job.id].outcome):  # an ended job needs no budget
            true = self.site.jobs[job.id].true_ticket or job.ticket
            # With the gate open, a job can start as if an admission that failed had landed.
            is_true = (job.ticket.budget, job.ticket.since) == (true.budget, true.since)
            promise(is_true or not self.site.admissions_are_sure, f"P6: the copy of job {job.id}'s ticket is wrong")
        self._tickets.keep(cluster.jobs)
        running = [job.id for job in cluster.jobs if job.state is State.RUNNING and job.id in self._reports]
        reports = {name: self._reports[name] for name in running if not self._happens("read fails")}
        world = TickInput(
            cluster, {"n": self.site.node_report}, reports, dict(self._instructions), pool=self.site.listing()
        )
        decision = reconcile.reconcile(world, self._ledger, self._config, self._policy)
        before = {move.id for move in self._ledger.moves if move.going_s}
        for move in (move for move in decision.ledger.moves if move.going_s and move.id not in before):
            for job in (self.site.jobs[leg.job_id] for leg in move.legs if leg.source):
                has_saved = job.lies or not job.wrapper or job.wrapper.has_saved
                promise(has_saved, f"P1: a move went ahead before job {job.record.id} had saved")
        self._ledger, self._actions = decision.ledger, list(decision.actions)

    def _answer_late_calls(self):
        """slurmctld takes calls in order, so one that timed out lands before the next is answered."""
        while self._late_calls:
            self._call(self._late_calls.pop(0))

    def _apply(self, action):
        self._note(action)
        if isinstance(action, Update):
            self._tickets.prepare(action)
        if isinstance(action, SendInstruction):
            job = self.site.jobs.get(action.job.id)
            may_be_asked = not job or job.opted_in or job.lies or action.instruction.verb is not Verb.SAVE
            promise(may_be_asked, f"P2: job {action.job.id} did not opt in, and was asked to save")
            self._write(
                f"instruction {action.job.id}",
                lambda: self._instructions.__setitem__(action.job.id, action.instruction),
            )
        elif isinstance(action, Update) and self._is_stalled("updates", "updates are refused"):
            self._note("refused")
        elif self._happens("call lands late"):
            self._late_calls.append(action)
        elif not self._happens("call is dropped"):
            self._answer_late_calls()
            self._call(action)
            if self._happens("call is repeated"):
                self._call(action)

    def _call(self, action):
        match action:
            case ShutGate():
                self.site.gate_is_shut = True
            case Update():
                self._check_budget(action)
                self.site.update(action)
            case Requeue():
                self.site.requeue_if_unchanged(action.job)

    def _check_budget(self, update):
        job = self.site.jobs.get(update.job.id)
        if job and update.node and update.ticket.budget and not job.delayed and not job.needs_mib:
            # A run's first three seconds count as its restart, and part seconds go unseen.
            most_s = 60 - job.checkpoint_s * 0.8 + 7 * job.record.run + 1
            promise(update.ticket.budget.left_s <= most_s, f"P6: a requeue refilled the time of job {job.record.id}")

    def _crash(self):
        self._tickets = TicketKeeper(self.site)
        self._path.unlink(missing_ok=True)
        if not self._happens("ledger is lost"):
            LedgerStore(self._path).save(self._ledger)
        self._ledger, self._actions = LedgerStore(self._path).load(), []
        self._stalled_until_s["daemon"] = self.site.now_s + (130 if self._happens("daemon is down for long") else 2)
