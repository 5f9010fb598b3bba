"""The nodes as the running controller has them: their GRES, the jobs that hold it, and slurm-miso's own drains."""

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.slurm.gres_conf import GresConf
from slurm_miso.slurm.gres_syntax import counts_of

OUR_REASON = "slurm-miso"  # a drain is ours to resume only if its reason begins with this
_DRAINED_FOR_RESTART = f"{OUR_REASON}: its GRES has changed, and Slurm must be restarted"
_SHARING = {"gpu": ("gpu", "mps", "shard"), "mig": ("mig",)}  # the GRES whose jobs depend on each layout


@dataclass(frozen=True)
class LiveNode:
    gres: str
    state: str
    reason: str
    has_registered: bool  # since slurmctld started, with a configuration that the controller accepts

    @property
    def is_drained(self) -> bool:
        return "DRAIN" in self.state

    @property
    def is_drained_by_us(self) -> bool:
        return self.is_drained and self.reason.startswith(OUR_REASON)

    def differences_from(self, gres: str) -> set[str]:
        """Which of `gpu` and `mig` the running controller has differently from this Gres= of slurm.conf."""
        kinds = set()
        if sum(counts_of(gres, "gpu").values()) != sum(counts_of(self.gres, "gpu").values()):
            kinds.add("gpu")
        if counts_of(gres, "mig") != counts_of(self.gres, "mig"):
            kinds.add("mig")
        return kinds

    def runs_with(self, gres: str) -> bool:
        return self.has_registered and not self.differences_from(gres)


def resume_restarted_nodes(slurm_conf: Path) -> list[str]:
    """End the drain of each node that now runs with the GRES that `install` gave it. Returns those nodes."""
    slurm = slurm_for(slurm_conf)
    listed = slurm.shell.run("sinfo", "--noheader", "--all", "--Node", "--states=drain", "--format=%N %E")
    reasons = dict(line.split(" ", 1) for line in listed.splitlines())
    drained = [node for node, reason in reasons.items() if reason == _DRAINED_FOR_RESTART]
    if not drained:
        return []
    live = LiveNodes(slurm)
    gres_of = GresConf.read(slurm_conf).gres_of
    restarted = [it for it in drained if it in live.nodes and live.nodes[it].runs_with(gres_of.get(it, ""))]
    if restarted:
        slurm.shut_gate()  # first, or a MIG job could start there without having been admitted
        live.resume(restarted)
    return restarted


def slurm_for(slurm_conf: Path) -> SlurmCommands:
    """A configless machine has no such file, and Slurm's commands then find the controller by themselves."""
    return SlurmCommands(os.environ | {"SLURM_CONF": str(slurm_conf)} if slurm_conf.is_file() else os.environ)


class LiveNodes:
    def __init__(self, slurm: SlurmCommands) -> None:
        """If the controller does not answer, `nodes` is empty and `error` says why."""
        self._slurm, self._run = slurm, slurm.shell.run
        self.nodes: dict[str, LiveNode] = {}
        self.error = ""
        try:
            self.refresh()
        except MisoError as error:
            self.error = str(error)

    def refresh(self) -> None:
        for fields in self._slurm.shell.show("nodes"):
            has_registered = fields.get("SlurmdStartTime") != "None" and "INVAL" not in fields["State"]
            node = LiveNode(fields.get("Gres", ""), fields["State"], fields.get("Reason", ""), has_registered)
            self.nodes[fields["NodeName"]] = node

    def holders(self, node: str, kinds: Collection[str]) -> list[str]:
        """The jobs that hold `gpu` or `mig` on the node, as `kinds` says, or that have been admitted to it."""
        if not kinds or node not in self.nodes:
            return []
        names = [name for kind in kinds for name in _SHARING[kind]]
        found = [job.id for job in self._slurm.jobs() if job.place and job.place.node == node] if "mig" in kinds else []
        states = "--states=running,suspended,stopped,completing,configuring,resizing,signaling"
        listed = self._run("squeue", "--noheader", "--all", states, f"--nodelist={node}", "--format=%A %i")
        for number, job_id in map(str.split, listed.splitlines()):
            with suppress(MisoError):  # it has just ended
                # The allocation, not the request: an exclusive job holds GPUs that it did not ask for.
                held = re.findall(r"CPU_IDs=.* GRES=(\S*)", self._run("scontrol", "--details", "show", "job", number))
                if any(counts_of(gres, name) for gres in held for name in names):
                    found.append(job_id)
        return list(dict.fromkeys(found))

    def drain(self, nodes: Iterable[str]) -> list[str]:
        """Returns the nodes that were in service. The others keep their reason."""
        self.refresh()
        in_service = [node for node in nodes if node in self.nodes and not self.nodes[node].is_drained]
        if in_service:
            self._update(in_service, "State=DRAIN", f"Reason={_DRAINED_FOR_RESTART}")
        return in_service

    def resume(self, nodes: Collection[str]) -> None:
        """UNDRAIN, unlike RESUME, leaves a node that is also down as it is."""
        if nodes:
            self._update(nodes, "State=UNDRAIN")

    def _update(self, nodes: Iterable[str], *fields: str) -> None:
        self._run("scontrol", "update", f"NodeName={','.join(nodes)}", *fields)
