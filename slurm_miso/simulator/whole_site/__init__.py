"""Simulates a whole site: nodes, jobs of several GPUs, and Slurm's queue. docs/simulator.md describes the model.

`simulate_site` runs the daemon's own planner. `estimate_site` follows simpler rules, for histories too long for that.
"""

from slurm_miso.simulator.whole_site.description import Site, SiteFigures, SiteJob
from slurm_miso.simulator.whole_site.engine import SiteSchedule, simulate_site

__all__ = ["Site", "SiteFigures", "SiteJob", "SiteSchedule", "simulate_site"]
