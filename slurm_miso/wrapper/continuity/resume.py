"""Decides whether a restarted program has resumed from where it saved."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Position:
    """A program's own count of its batches."""

    batches: int
    stop: int | None = None  # the count at which its loop ends
    spans_runs: bool = False  # the program has said that it counts over all runs

    def is_comparable_with(self, other: "Position") -> bool:
        """A loop over the remaining work counts from 0 in each run, and so it ends at another count each time."""
        return (self.spans_runs and other.spans_runs) or (self.stop is not None and self.stop == other.stop)


def lost_progress(saved: Position | None, resumed: Position | None, *, checkpoint_is_gone: bool) -> str:
    """Describes the loss. Empty if there is no sign of one."""
    if saved and resumed and saved.is_comparable_with(resumed):
        if resumed.batches < saved.batches:
            return f"it saved at batch {saved.batches} but resumed at batch {resumed.batches}"
        return ""
    return "the checkpoint that it saved was gone when it restarted" if checkpoint_is_gone else ""
