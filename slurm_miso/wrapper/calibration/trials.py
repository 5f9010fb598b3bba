"""Submits the trials. They run one at a time, so that none slows another down."""

import os
import subprocess
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuModel, Profile
from slurm_miso.model.ticket import CALIBRATION
from slurm_miso.model.trial import Trial
from slurm_miso.spool.layout import Spool

_LINES_SHOWN = 10


@dataclass(frozen=True)
class Calibrator:
    model: GpuModel
    other_nodes: tuple[str, ...]  # the nodes to exclude, because they have another GPU model

    @classmethod
    def of(cls, config: Config, typed: str | None) -> "Calibrator":
        """Chooses the most common GPU model whose name contains `typed`."""
        gpus = Spool(Path(config.spool)).read_gpus(list(config.managed))
        models = Counter(gpu.model for gpu in gpus.values() if gpu.model)
        cards = {(node, gpu.model.name) for (node, _), gpu in gpus.items() if gpu.model}
        for model, _ in models.most_common():
            if (typed or "").lower() in model.name.lower():
                own = {node for node, card in cards if card == model.name}
                others = {node for node, card in cards if card != model.name}
                return cls(model, tuple(sorted(others if own - others else others - own)))
        there = ", ".join(sorted({card for _, card in cards}))
        raise MisoError(
            f"no GPU here is named {typed!r}. There are: {there}." if there else "no node has a usable GPU."
        )

    def run(self, profile: Profile, command: Sequence[str], slurm_options: Sequence[str]) -> Trial:
        """Runs `command`, which must print a Trial as JSON. It uses srun, so the job is pinned and ends with us."""
        excluded = [f"--exclude={','.join(self.other_nodes)}"] if self.other_nodes else []
        ours = f"--gres=mig:{profile.compute}", f"--job-name={CALIBRATION}", "--ntasks=1", "--quiet"
        # Inside a job, srun would make a step on that job's slice.
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM_JOB", "SLURM_STEP"))}
        try:
            done = subprocess.run(
                ["srun", *excluded, *slurm_options, *ours, *command],
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
            )
            trial = msgspec.json.decode(done.stdout.strip().rpartition("\n")[2], type=Trial)
        except FileNotFoundError as error:
            raise MisoError("srun is not on the PATH. Run this where Slurm's commands work.") from error
        except msgspec.DecodeError:
            trial = Trial(profile.name, problem="the job did not run")
        if trial.problem:
            stderr_tail = "".join(f"\n  {line}" for line in (done.stderr or "").splitlines()[-_LINES_SHOWN:])
            raise MisoError(f"on {profile.name}, {trial.problem}.{stderr_tail}")
        if trial.profile != profile.name:
            raise MisoError(
                f"the job asked for {profile.name} but got {trial.profile}. Choose a node with --slurm=--nodelist=NAME."
            )
        return trial
