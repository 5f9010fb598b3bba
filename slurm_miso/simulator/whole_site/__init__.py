"""Simulates a whole site: nodes, jobs of several GPUs, and Slurm's queue. docs/simulator.md describes the model.

`simulate_site` runs the daemon's own planner. `estimate_site` follows simpler rules, for histories too long for that.
"""

from slurm_miso.simulator.whole_site.description import Site, SiteFigures, SiteJob
from slurm_miso.simulator.whole_site.engine import SiteSchedule
from slurm_miso.simulator.whole_site.estimate import estimate_site
from slurm_miso.simulator.whole_site.inputs import site_jobs
from slurm_miso.simulator.whole_site.replay import simulate_site

__all__ = ["Site", "SiteFigures", "SiteJob", "SiteSchedule", "estimate_site", "simulate_site", "site_jobs"]
