"""Names of systems: `tiresias:SCHEDULE/SCHEME`, `blox:ORDER/PLACEMENT/ADMISSION`, `deepboot:PLACER`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from slurm_miso.errors import MisoError, unknown_choice
from slurm_miso.simulator.published import tiresias
from slurm_miso.simulator.published.blox import stages
from slurm_miso.simulator.published.blox.rounds import Blox
from slurm_miso.simulator.published.deepboot import lending
from slurm_miso.simulator.published.loop import Scheduler
from slurm_miso.simulator.published.settings import SystemSettings

SYSTEMS = ("tiresias", "blox", "deepboot")
_DEFAULTS = {"tiresias": ("fifo", "count"), "blox": ("fifo", "scattered", "all"), "deepboot": ("lend",)}


@dataclass(frozen=True)
class System:
    name: str
    rule: str
    placement: str = ""
    admission: str = ""

    def __str__(self) -> str:
        """The system's name, without the trailing parts that have their default values."""
        parts = [it for it in (self.rule, self.placement, self.admission) if it]
        parts = list(dict.fromkeys(parts))  # gandiva is its own scheme
        while len(parts) > (self.name != "deepboot") and parts[-1] == _DEFAULTS[self.name][len(parts) - 1]:
            parts.pop()
        return f"{self.name}:{'/'.join(parts)}" if parts else self.name

    def scheduler(self, settings: SystemSettings) -> Scheduler:
        if self.name == "tiresias":
            return tiresias.make_scheduler(self.rule, self.placement, settings)
        if self.name == "blox":
            return Blox(self.rule, self.placement, self.admission, settings)
        return lending.DeepBoot(self.rule, settings)


def is_system(policy: str) -> bool:
    return policy.lower().partition(":")[0] in SYSTEMS


def system_named(typed: str, scheme: str = "count", placement: str = "scattered", admission: str = "all") -> System:
    """Parses a system's name. The other arguments supply the parts that the name omits."""
    name, _, rest = typed.lower().partition(":")
    parts = rest.split("/") if rest else []
    given = {"tiresias": [scheme], "blox": [placement, admission], "deepboot": []}[name]
    if len(parts) > len(_DEFAULTS[name]):
        raise MisoError(
            f"the policy {typed!r} has too many parts. The full form is {name}:{'/'.join(_DEFAULTS[name])}."
        )
    rule, *stage = [*parts, *[_DEFAULTS[name][0], *given][len(parts) :]]
    if name == "deepboot":
        return System(name, _one_of("DeepBoot placer", rule, lending.PLACERS))
    if name == "blox":
        order, placer = _one_of("Blox scheduler", rule, stages.ORDERS), _one_of("placement", stage[0], stages.PLACERS)
        return System(name, order, placer, _admission(stage[1]))
    schedule, scheme = (
        _one_of("Tiresias schedule", rule, tiresias.SCHEDULES),
        _one_of("scheme", stage[0], tiresias.SCHEMES),
    )
    if scheme == "gandiva" != schedule:
        raise MisoError("the scheme gandiva can only be used with the policy tiresias:gandiva.")
    return System(name, schedule, tiresias.scheme_in_use(schedule, scheme))


def _one_of(kind: str, typed: str, choices: Iterable[str]) -> str:
    if typed.lower() not in choices:
        raise unknown_choice(kind, typed, choices)
    return typed.lower()


def _admission(typed: str) -> str:
    if typed.lower() == "all":
        return "all"
    if not re.fullmatch(r"\d{1,4}(\.\d{1,4})?", typed):
        raise MisoError(f"the admission {typed!r} is neither 'all' nor a load factor such as 1.2.")
    return str(float(typed))
