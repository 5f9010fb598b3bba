"""When to save. These are pure functions of what has been measured."""

from dataclasses import dataclass, replace

_LARGEST_SHARE = 0.01  # of the job's time that saves take by default
_SHORTEST_INTERVAL_S = 10.0
_ASSUMED_MIB_PER_S = 1000  # of the GPU's memory, until a save has been measured
_SAVES_REMEMBERED = 3
_MARGIN_S = 12.0
_SHORTEST_BLIND_LEAD_S, _LONGEST_BLIND_LEAD_S = 20.0, 300.0


@dataclass(frozen=True)
class SaveTimes:
    """A stage's latest saves, over all of its runs."""

    saves_s: tuple[float, ...] = ()
    longest_wait_s: float = 0.0  # for the program to reach a place where it can save

    def with_save(self, save_s: float) -> "SaveTimes":
        return replace(self, saves_s=(*self.saves_s, save_s)[-_SAVES_REMEMBERED:])

    def with_wait(self, wait_s: float) -> "SaveTimes":
        return replace(self, longest_wait_s=max(self.longest_wait_s, wait_s))


def default_interval_s(times: SaveTimes, peak_mib: int, limit_s: float | None) -> float:
    """The first save comes within half of the time limit, so that its cost is known before the limit is near."""
    if times.saves_s:
        return max(_SHORTEST_INTERVAL_S, max(times.saves_s) / _LARGEST_SHARE)
    assumed_s = max(_SHORTEST_INTERVAL_S, peak_mib / _ASSUMED_MIB_PER_S / _LARGEST_SHARE)
    return min(assumed_s, limit_s / 2) if limit_s else assumed_s


def lead_s(times: SaveTimes, limit_s: float) -> float:
    """How long before the time limit the program is asked to save. At least half of the time is left for work."""
    if times.saves_s:
        needed_s = _MARGIN_S + 2 * max(times.saves_s)
    else:
        needed_s = min(max(limit_s / 10, _SHORTEST_BLIND_LEAD_S), _LONGEST_BLIND_LEAD_S)
    return min(needed_s + 1.5 * times.longest_wait_s, limit_s / 2)
