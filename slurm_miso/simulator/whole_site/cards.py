"""The GPUs that hold slices in an estimate. Sizes are counted, and the positions of slices are ignored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from slurm_miso.model.geometry import GpuModel
from slurm_miso.simulator.whole_site.description import SiteJob


@dataclass(eq=False, slots=True)
class SliceRun:
    job: SiteJob
    speeds: Sequence[float]  # on each of the model's sizes
    floor: int  # a size, as are the next two; a pinned job that is given more has its floor raised
    is_resizable: bool
    left_s: float  # its work, as of `since_s`
    size: int = -1
    since_s: float = 0.0
    ends_by_s: float = 0.0
    card: "SlicedCard | None" = None
    version: int = 0  # an end that was scheduled for an earlier version is ignored


@dataclass(eq=False, slots=True)
class SlicedCard:
    number: int
    is_dedicated: bool
    runs: list[SliceRun] = field(default_factory=list)
    slots: int = 0  # what the floors of its jobs take, as is the next
    compute: int = 0
    pinned: int = 0


class SlicedCards:
    """Keeps the cards sorted by how many jobs they have, so that no decision has to look at all of them."""

    def __init__(self, model: GpuModel) -> None:
        self._slots, self._compute = [it.slots for it in model.profiles], [it.compute for it in model.profiles]
        counts = range(model.whole.compute + 1)
        self.with_room: list[dict[SlicedCard, None]] = [{} for _ in counts]
        self._with_resizable: list[dict[SlicedCard, None]] = [{} for _ in counts]
        self.by_number: dict[int, SlicedCard] = {}
        self._used_slots = 0
        self._too_large: set[int] = set()  # the sizes that no card has held since room was last made

    @property
    def spare_gpus(self) -> float:
        """What would be left if every job had its floor."""
        return len(self.by_number) - self._used_slots / self._slots[-1]

    def add(self, card: SlicedCard) -> None:
        self.by_number[card.number] = card
        self._too_large.clear()
        self._file(card)

    def remove(self, card: SlicedCard) -> None:
        del self.by_number[card.number]
        self._unfile(card)

    def join(self, run: SliceRun, card: SlicedCard) -> None:
        self._unfile(card)
        card.runs.append(run)
        run.card = card
        self._count(run, card, 1)

    def leave(self, run: SliceRun) -> SlicedCard:
        card, run.card = run.card, None
        assert card
        self._unfile(card)
        card.runs.remove(run)
        self._count(run, card, -1)
        self._too_large = {size for size in self._too_large if not self.holds(card, size)}
        return card

    def _count(self, run: SliceRun, card: SlicedCard, sign: int) -> None:
        card.slots += sign * self._slots[run.floor]
        card.compute += sign * self._compute[run.floor]
        card.pinned += sign * (not run.is_resizable)
        self._used_slots += sign * self._slots[run.floor]
        self._file(card)

    def _file(self, card: SlicedCard) -> None:
        if self.holds(card, 0):
            self.with_room[len(card.runs)][card] = None
        if card.pinned < len(card.runs):
            self._with_resizable[len(card.runs)][card] = None

    def _unfile(self, card: SlicedCard) -> None:
        self.with_room[len(card.runs)].pop(card, None)
        self._with_resizable[len(card.runs)].pop(card, None)

    def holds(self, card: SlicedCard, size: int) -> bool:
        has_slots = card.slots + self._slots[size] <= self._slots[-1]
        return has_slots and card.compute + self._compute[size] <= self._compute[-1]

    def emptiest(self, size: int, accepts: Callable[[SlicedCard], bool]) -> SlicedCard | None:
        if size in self._too_large:
            return None
        slots, compute = self._slots[-1] - self._slots[size], self._compute[-1] - self._compute[size]
        fitting = (it for cards in self.with_room for it in cards if it.slots <= slots and it.compute <= compute)
        if not (first := next(fitting, None)):
            self._too_large.add(size)
        return first if not first or accepts(first) else next(filter(accepts, fitting), None)

    def crowded_run(self, least_jobs: int) -> SliceRun | None:
        """The slowest resizable job of the fullest card, if that has at least so many jobs."""
        card = next((card for cards in reversed(self._with_resizable[least_jobs:]) for card in cards), None)
        resizable = (it for it in card.runs if it.is_resizable) if card else ()
        return min(resizable, key=lambda it: it.speeds[it.size], default=None)

    def sizes(self, card: SlicedCard) -> list[int]:
        """Starts from the floors, and gives each further compute slice to the resizable job that gains most."""
        slots, compute = self._slots, self._compute
        sizes = [run.floor for run in card.runs]
        free_slots, free_compute = slots[-1] - card.slots, compute[-1] - card.compute
        while free_compute:
            best, chosen = -1.0, None
            for position, run in enumerate(card.runs):
                now = sizes[position]
                for size in range(now + 1, len(slots)) if run.is_resizable else ():
                    if slots[size] - slots[now] > free_slots or compute[size] - compute[now] > free_compute:
                        break
                    gain = (run.speeds[size] - run.speeds[now]) / (compute[size] - compute[now])
                    if gain > best:
                        best, chosen = gain, (position, now, size)
            if not chosen:
                break
            position, now, sizes[chosen[0]] = chosen
            free_slots -= slots[sizes[position]] - slots[now]
            free_compute -= compute[sizes[position]] - compute[now]
        return sizes
