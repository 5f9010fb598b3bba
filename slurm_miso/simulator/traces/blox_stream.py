"""Blox's workload generator: an endless stream with exponential gaps and log-uniform durations."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from slurm_miso.errors import MisoError
from slurm_miso.simulator.traces.records import TraceRecord

_SIZES, _SIZE_WEIGHTS = (1, 2, 4, 8), (0.70, 0.10, 0.15, 0.05)
_MODELS, _MODEL_WEIGHTS = ("image", "language", "speech"), (34, 33, 33)
_USUAL, _SMALL = ((1.5, 3.0), (3.0, 4.0)), ((1.5, 2.5), (2.5, 2.7))  # powers of ten, in minutes
_SHORT_SHARE, _MAX_LOGGED_GPUS = 0.8, 16


@dataclass(frozen=True)
class Stream:
    jobs_per_hour: float
    seed: int = 1
    small: bool = False
    logged: Sequence[TraceRecord] = ()  # jobs to cycle through, in place of synthetic ones
    keep_durations: bool = False  # of the logged jobs
    multi_gpu: bool = False  # whether the logged jobs keep their sizes

    def __iter__(self) -> Iterator[TraceRecord]:
        draw, at_s, logged = random.Random(self.seed), 0.0, self._usable()
        for number in count():
            at_s += math.ceil(3600 * -math.log(1 - draw.random()) / self.jobs_per_hour)
            short, long = _SMALL if self.small else _USUAL
            duration_s = 60 * 10 ** draw.uniform(*(short if draw.random() < _SHORT_SHARE else long))
            gpus, model = draw.choices(_SIZES, _SIZE_WEIGHTS)[0], draw.choices(_MODELS, _MODEL_WEIGHTS)[0]
            if logged:
                job = logged[number % len(logged)]
                gpus = min(job.gpus, _MAX_LOGGED_GPUS) if self.multi_gpu else 1
                duration_s = job.duration_s if self.keep_durations else duration_s
            yield TraceRecord(str(number), at_s, duration_s, gpus, gpus * duration_s, workload=model)

    def _usable(self) -> list[TraceRecord]:
        usable = [job for job in self.logged if 10**1.5 < job.duration_s / 60 < 10**4]
        if self.logged and not usable:
            raise MisoError("Blox's workload takes jobs of 32 to 10,000 minutes, and the trace has none.")
        return usable
