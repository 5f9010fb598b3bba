"""A measured speed curve: the size that it recommends, and its output as text, a profiles.csv row and a plot."""

import math
from dataclasses import dataclass
from pathlib import Path

from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.trial import Trial

_MIN_MARGINAL_GAIN = 0.5  # a larger size must add this fraction of the speed that perfect scaling would add
_BAR_COLUMNS = 40


@dataclass(frozen=True)
class MeasuredCurve:
    model: GpuModel
    trials: dict[str, Trial]  # by profile, for the sizes that the program fits

    def speeds(self) -> dict[str, float]:
        """The speed on each size relative to the whole GPU, smallest size first."""
        steps_s = {
            it.name: self.trials[it.name].step_s or math.inf for it in self.model.profiles if it.name in self.trials
        }
        return {name: steps_s[self.model.whole.name] / step_s for name, step_s in steps_s.items()}

    def _share(self, name: str) -> float:
        return self.model.share(self.model.profiles[self.model.size_of(name)])

    def recommended(self) -> str:
        """The size above which a larger slice adds less than half of what perfect scaling would add."""
        speeds = self.speeds()
        return max(speeds, key=lambda name: speeds[name] - _MIN_MARGINAL_GAIN * self._share(name))

    def lines(self) -> list[str]:
        speeds, lines = self.speeds(), [f"{'Size':<9} {'Seconds a batch':>15}  Speed"]
        for name in (profile.name for profile in self.model.profiles):
            if name not in speeds:
                lines.append(f"{name:<9} {'out of memory':>15}")
                continue
            bar = "#" * round(_BAR_COLUMNS * speeds[name] / max(speeds.values()))
            lines.append(f"{name:<9} {self.trials[name].step_s:>15.4g}  {speeds[name]:>5.0%} {bar}")
        best = self.recommended()
        advice = f"{speeds[best]:.0%} of the speed, on {self._share(best):.0%} of the {self.model.name}"
        return [*lines, f"Recommended: --gres=mig:{best} ({advice})."]

    def plot(self, path: Path, title: str) -> None:
        from matplotlib.figure import Figure  # slow to import, and seldom wanted

        speeds, best, figure = self.speeds(), self.recommended(), Figure(figsize=(6, 4), layout="constrained")
        shares, axes = list(map(self._share, speeds)), figure.subplots()
        axes.plot([0, 1], [0, 1], ":", color="grey", label="proportional to the share of the GPU")
        axes.plot(shares, list(speeds.values()), "o-", label="measured")
        axes.plot(self._share(best), speeds[best], "*", markersize=16, label="recommended")
        axes.set_xticks(shares, list(speeds))
        axes.set(xlim=(0, 1.05), ylim=(0, None), ylabel="Speed, relative to the whole GPU")
        axes.set_title(f"{title} on the {self.model.name}", parse_math=False)
        axes.legend()
        figure.savefig(path)


def as_cells(model: GpuModel, trials: dict[str, Trial]) -> dict[str, str]:
    whole = trials.get(model.whole.name) or Trial("")
    cells = {"reserved_mib": str(whole.peak_mib or ""), "first_step_s": f"{whole.first_step_s or 0:.1f}"}
    for profile in reversed(model.profiles):
        cells[f"step_s_{profile.compute}g"] = f"{trials[profile.name].step_s:.5g}" if profile.name in trials else ""
    return cells
