"""Useful: jobs wait for GPUs, and a node has the CPUs and RAM for one more, so that a slice starts somebody sooner."""

from collections.abc import Sequence

from msgspec import Struct

from slurm_miso.policies.routing.refusal import Refusal, Rule


class Host(Struct, frozen=True):
    """A node of the pool on which the job may run."""

    name: str
    gpus: int
    cpus: int
    ram_mib: int  # 0 where Slurm does not count memory
    free_gpus: int = 0
    has_room_now: bool = False  # a borrowed GPU has a free slice for the job, and the node has its CPUs and RAM free


def useful(cpus: int, ram_mib: int, hosts: Sequence[Host], wanted_gpus: int) -> frozenset[str] | Refusal:
    """The nodes on which a slice helps. `wanted_gpus` are those that jobs wait for on them, with this job's one."""
    lacking = wanted_gpus - sum(host.free_gpus for host in hosts)
    if lacking <= 0:
        return Refusal(Rule.USEFUL, "there is a free GPU for every job that waits")
    at_once = frozenset(host.name for host in hosts if host.has_room_now)
    if lacking == 1:
        return at_once or Refusal(Rule.USEFUL, "no other job waits that could have the rest of its GPU")
    roomy = frozenset(host.name for host in hosts if _holds_one_more(host, cpus, ram_mib))
    return (at_once | roomy) or Refusal(
        Rule.USEFUL,
        "no node has the CPUs and RAM for more such jobs than it has GPUs",
        "Ask for fewer CPUs or less RAM, if the job can do without them.",
    )


def _holds_one_more(host: Host, cpus: int, ram_mib: int) -> bool:
    jobs = host.gpus + 1
    return jobs * cpus <= host.cpus and (not host.ram_mib or jobs * ram_mib <= host.ram_mib)
