"""A cluster whose facts a test writes out, and the daemon's ticks on it."""

from dataclasses import replace

from slurm_miso import catalogue
from slurm_miso.config import Config
from slurm_miso.daemon.control.reconcile import reconcile
from slurm_miso.daemon.control.tick import TickInput
from slurm_miso.model.actions import Requeue, SendInstruction, ShutGate, Update
from slurm_miso.model.cluster import Cluster, SlurmJob, SlurmNode, State, mig_type_of
from slurm_miso.model.controls import Controls
from slurm_miso.model.geometry import Place
from slurm_miso.model.ledger import Ledger
from slurm_miso.model.messages import GpuReport, HookState, NodeReport, Report, SliceReport, SliceState
from slurm_miso.model.plan import Change, Plan
from slurm_miso.model.ticket import Assignment, Ticket

A100 = catalogue.gpu_model("A100-40GB")
CONFIG = Config("/spool", {"n": [0]})
WHOLE, LEFT, RIGHT = Place("n", 0, "7g.40gb", 0), Place("n", 0, "4g.20gb", 0), Place("n", 0, "3g.20gb", 4)
NODE = SlurmNode(
    "n", cpus=64, free_cpus=32, free_ram_mib=10**5, partitions=frozenset({"p"}), mig_types=frozenset({"g0", "g1"})
)


class Scene:
    """Also the policy: it asks for whatever the test says, and keeps the snapshot that it was shown."""

    def __init__(self):
        self.now_s, self.ledger, self.gate_until_s, self.max_time_s = 1000.5, Ledger(), 10**9, {}
        self.jobs, self.reports, self.instructions, self.slices, self.wanted = {}, {}, {}, {}, ()
        self.config, self.controls, self.quotas = CONFIG, Controls(), {}
        self.node, self.failures, self.edit_results, self.cluster_facts = NODE, (), {}, {}
        self.hooks, self.input_facts = HookState.PLUGIN, {}

    def plan(self, snapshot, memory):
        self.snapshot, self.seen = snapshot, {job.id: job for job in snapshot.jobs}
        return Plan(tuple(Change(job_id, place, "why") for job_id, place in self.wanted))

    def add(self, job_id, place=None, ask="any", timed=False, **facts):
        ticket = Ticket(ask, 900, wrapped=True, timed=timed, programs=1, assignment=place and Assignment(0, place))
        state = State.RUNNING if place else State.PENDING
        usual = {"eligible_s": 900, "partitions": ("p",)}
        if place:  # its ticket has been restored from the copy in the spool
            usual |= {"mig_type": mig_type_of(place.gpu), "ticket_in_comment": False}
        self.jobs[job_id] = SlurmJob(job_id, ticket, state, **usual | facts)
        if place:
            self.reports[job_id] = Report(0, 1, can_save=True)
            self.slices[job_id] = SliceReport(
                place.profile, place.start, A100.profile(place.profile).slots, SliceState.READY, job_id, 0
            )

    def edit(self, job_id, **facts):
        self.jobs[job_id] = replace(self.jobs[job_id], **facts)

    def says(self, job_id, phase, **facts):
        move = self.instructions[job_id].move if job_id in self.instructions else 0
        self.reports[job_id] = replace(self.reports[job_id], **{"phase": phase, "move": move, **facts})

    def requeued(self, job_id):
        at_s = int(self.now_s)
        self.edit(job_id, state=State.PENDING, run=1, submitted_s=at_s, eligible_s=at_s + 121, stopped_by="BeginTime")

    def tick(self, *wanted, after_s=0.1):
        self.wanted, self.now_s = wanted, self.now_s + after_s
        cluster = Cluster(self.now_s, tuple(self.jobs.values()), {"n": self.node}, self.max_time_s, self.gate_until_s)
        node = NodeReport("n", 1, (GpuReport(0, A100, tuple(self.slices.values())),), self.failures, self.hooks)
        world = TickInput(
            replace(cluster, quotas=self.quotas, **self.cluster_facts),
            nodes={"n": node},
            reports=dict(self.reports),
            instructions=dict(self.instructions),
            controls=self.controls,
            edit_results=self.edit_results,
            **self.input_facts,
        )
        decision = reconcile(world, self.ledger, self.config, self)
        self.ledger, self.actions, done = decision.ledger, decision.actions, []
        self.events = [text for _, text in decision.events]
        for action in decision.actions:
            match action:
                case SendInstruction():
                    self.instructions[action.job.id] = action.instruction
                    done.append(f"{action.instruction.verb} {action.job.id}{' again' if action.is_repeat else ''}")
                case Update() if action.verb != "waits":
                    done.append(f"{action.verb.split()[0]} {action.job.id}")
                case Requeue():
                    done.append(f"requeue {action.job.id}")
                case ShutGate():
                    done.append("shut")
        return done

    def update(self):
        return next(action for action in self.actions if isinstance(action, Update) and action.verb != "waits")
