"""All that the router may know of a waiting job. There is no field for its program, its duration or its speed."""

from msgspec import Struct

from slurm_miso.model.job_kind import Number


class Candidate(Struct, frozen=True, cache_hash=True):
    """It has no id, so the tasks of an array are equal, and are judged once."""

    numbers: tuple[Number, ...] = ()
    array: str = ""  # the id of its array, if it is a task
    limit_s: float | None = None  # its time limit on a whole GPU
    max_time_s: float | None = None  # the longest limit that its partition, QOS and association allow
