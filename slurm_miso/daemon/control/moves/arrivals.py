"""The last step of a move: admits each of its jobs as soon as the job's new place is free."""

from slurm_miso.daemon.control.gate import admission
from slurm_miso.daemon.control.planning.capacity import Capacity
from slurm_miso.daemon.control.planning.view import RoutedSizes
from slurm_miso.daemon.control.results import Result
from slurm_miso.daemon.control.tick import Tick


def admit(tick: Tick, capacity: Capacity, routed_sizes: RoutedSizes) -> tuple[Capacity, list[Result]]:
    """Returns the capacity that is left, and the admissions."""
    results: list[Result] = []
    starting_on = {place.node for place in capacity.admitted.values()}
    legs = (leg for move in tick.ledger.moves if move.going_s is not None for leg in move.legs)
    for leg in legs:
        job, place = tick.jobs[leg.job_id], leg.target
        if not place or not job.waiting or job.claim or job.id in capacity.admitted:
            continue
        if admission.may_start(tick, job, place.node, starting_on) and capacity.has_room_for(job, place):
            results += admission.admit(tick, job, place, admission.why_size(job, routed_sizes, leg.reason))
            capacity = capacity.with_admission(job, place)
            starting_on.add(place.node)
    return capacity, results
