"""How a run of a job ended, as Slurm recorded it."""

from dataclasses import dataclass

_WORDS = {
    "COMPLETED": "it completed",
    "CANCELLED": "it was cancelled",
    "TIMEOUT": "it reached its time limit",
    "DEADLINE": "it could not end by its deadline",
    "NODE_FAIL": "its node failed",
    "BOOT_FAIL": "its node failed to boot",
    "PREEMPTED": "it was preempted",
    "OUT_OF_MEMORY": "it ran out of the node's memory (--mem), which is not the GPU's",
    "FAILED": "it failed",
}
ENDED = "The job ended"  # how the last event of a job's log begins


@dataclass(frozen=True, slots=True)
class Ending:
    job_id: str
    state: str
    end_s: int
    has_run: bool = True
    exit_code: int = 0
    signal: int = 0
    node: str = ""
    asks_for_mig: bool = True

    @property
    def is_final(self) -> bool:
        return self.state in _WORDS

    def __str__(self) -> str:
        text = _WORDS.get(self.state, "Slurm gave no cause")
        if not self.has_run:
            text += " while it waited"
        elif self.state == "FAILED":
            text += f" on signal {self.signal}" if self.signal else f" with exit code {self.exit_code}"
        elif self.state == "NODE_FAIL" and self.node:
            text = f"its node, {self.node}, failed"
        return f"{text} ({self.state})"
