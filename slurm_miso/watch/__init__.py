"""Measures each one-GPU job from its node, and changes nothing. See docs/routing.md.

To use the records elsewhere:

    runs = WatchedRuns(Spool(Path(config.spool))).read_all(since_s)  # spool/watched.py and model/watched.py
    model = fit.model_of(run)  # speed/fit.py; None if the card cannot be cut
    size = fit.smallest_fit(model, run.peak_mib, run.use, config.max_slowdown)

`WatchedRun.job_id` and `raw_id` match sacct's JobID and JobIDRaw. A job has one record for each of its runs.
"""
