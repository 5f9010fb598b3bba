"""Chooses the waiting `gpu:1` jobs that may have a slice. The planner is shown them as if they waited at the gate.

Slurm knows nothing of an offer. The job is edited only if it is admitted, and until then Slurm may start it itself.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial

from slurm_miso.daemon.control.planning.capacity import Capacity
from slurm_miso.daemon.control.planning.requirements import Eligibility
from slurm_miso.daemon.control.planning.view import RoutedSize, RoutedSizes
from slurm_miso.daemon.control.routing import kinds, pauses, rules
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.geometry import GpuModel, Profile
from slurm_miso.policies.routing.proved import Proof, proved
from slurm_miso.policies.routing.refusal import Refusal
from slurm_miso.policies.routing.router import Router
from slurm_miso.policies.routing.useful import Host, useful

_Kind = tuple[int, str]


@dataclass(frozen=True)
class Offers:
    jobs: tuple[SlurmJob, ...] = ()
    sizes: RoutedSizes = field(default_factory=dict)


def make(tick: Tick, router: Router | None) -> Offers:
    if not (router and tick.input.one_gpu.waiting) or pauses.is_paused(tick):
        return Offers()
    hosts, held, proof_of = _Hosts(tick), _slices_held(tick), cache(proved)
    jobs, sizes = [], {}
    for asked in tick.input.one_gpu.waiting:
        job, kind = asked.job, (asked.job.uid, asked.kind.digest)
        evidence = kinds.evidence_of(tick.ledger.history, *kind)
        if not evidence.watched or rules.refusal_of_request(asked, evidence):
            continue
        candidate, nodes = rules.candidate_of(asked, tick.input.cluster.max_time_s), hosts.suiting(job)
        answer = rules.grant_on_any(router, evidence, candidate, list(nodes), held[kind])
        if isinstance(answer, Refusal):
            continue
        grant, model = answer
        helpful = hosts.where_useful(nodes[model], job.partitions, job.cpus, job.ram_mib, model, grant.size)
        proof = proof_of(evidence, candidate, model)
        if isinstance(helpful, Refusal) or not isinstance(proof, Proof):
            continue
        if grant.is_trial:
            held[kind][job.id] = grant.size.name
        ticket = replace(job.ticket, proved_peak_mib=proof.peak_mib)
        jobs.append(replace(job, ticket=ticket, excluded=hosts.all_but(helpful)))
        sizes[job.id] = RoutedSize(grant.floor, grant.why)
    return Offers(tuple(jobs), sizes)


def _slices_held(tick: Tick) -> defaultdict[_Kind, dict[str, str]]:
    held: defaultdict[_Kind, dict[str, str]] = defaultdict(dict)
    for job in tick.jobs.values():
        if job.ticket.own and job.ticket.assignment:
            held[job.uid, job.ticket.similar_digest][job.id] = job.ticket.assignment.place.profile
    return held


class _Hosts:
    """The nodes that routing may use now. Most jobs are alike, so the answers are cached."""

    def __init__(self, tick: Tick) -> None:
        self._tick, self._capacity, self._eligibility = tick, Capacity.observe(tick), Eligibility(tick)
        lending = {gpu_id[0] for gpu_id in tick.gpus if gpu_id in tick.pool.gpus and tick.is_in_order(gpu_id)}
        # Without the watcher a trial would teach nothing, and a program that lowers its batch would go unseen.
        self._open = frozenset(it for it in lending & tick.input.watched_nodes if not pauses.is_paused(tick, it))
        self._wanted_gpus = Counter[tuple[str, ...]]()
        for job in tick.pool.gpu_jobs:
            if not job.is_running:
                self._wanted_gpus[job.partitions] += job.gpus_per_node * job.node_count
        self._by_model = cache(self._group_by_model)
        self.where_useful = cache(self._where_useful)
        self.all_but = cache(partial(_all_but, frozenset(tick.models_on)))

    def suiting(self, job: SlurmJob) -> Mapping[GpuModel, frozenset[str]]:
        return self._by_model(self._eligibility.nodes(job))

    def _group_by_model(self, allowed: frozenset[str] | None) -> dict[GpuModel, frozenset[str]]:
        """A node with several kinds of card is left out, since Slurm chooses which card a lease gets.

        Cards are alike if their names are: one that was never borrowed has only the profiles that we expect of it.
        """
        nodes: dict[str, set[str]] = defaultdict(set)
        models: dict[str, set[GpuModel]] = defaultdict(set)
        for node in self._open if allowed is None else self._open & allowed:
            card, *others = {model.name for model in self._tick.models_on[node]}
            if not others:
                nodes[card].add(node)
                models[card] |= self._tick.models_on[node]
        return {min(models[card], key=_surest_first): frozenset(it) for card, it in nodes.items()}

    def _where_useful(
        self,
        names: frozenset[str],
        partitions: tuple[str, ...],
        cpus: int,
        ram_mib: int,
        model: GpuModel,
        size: Profile,
    ) -> frozenset[str] | Refusal:
        capacity, hosts = self._capacity, []
        with_a_slice = self._with_a_free_slice(model, size)
        for name in sorted(names):
            node = self._tick.input.cluster.nodes[name]
            fits = cpus <= capacity.free_cpus[name] and ram_mib <= capacity.free_ram_mib[name]
            host = Host(
                name=name,
                gpus=node.gpus,
                cpus=node.cpus,
                ram_mib=node.ram_mib,
                free_gpus=node.gpus - node.used_gpus,
                has_room_now=fits and name in with_a_slice,
            )
            hosts.append(host)
        wanted = sum(count for theirs, count in self._wanted_gpus.items() if not set(theirs).isdisjoint(partitions))
        return useful(cpus, ram_mib, hosts, wanted)

    def _with_a_free_slice(self, model: GpuModel, size: Profile) -> set[str]:
        nodes = set()
        for gpu_id, gpu in self._tick.gpus.items():
            taken = self._capacity.held[gpu_id] | self._capacity.blocked[gpu_id]
            has_room = any(not size.mask(start) & taken for start in size.starts)
            if has_room and gpu.model and gpu.model.name == model.name and self._tick.is_in_service(gpu_id):
                nodes.add(gpu_id[0])
        return nodes


def _surest_first(model: GpuModel) -> tuple[bool, int]:
    return model.is_estimate, model.whole.memory_mib


def _all_but(every: frozenset[str], some: frozenset[str]) -> tuple[str, ...]:
    return tuple(sorted(every - some))
