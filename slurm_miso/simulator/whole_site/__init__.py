"""Simulates a whole site: nodes, jobs of several GPUs, and Slurm's queue. docs/simulator.md describes the model."""

from slurm_miso.simulator.whole_site.description import Site, SiteFigures, SiteJob
from slurm_miso.simulator.whole_site.engine import SiteSchedule
from slurm_miso.simulator.whole_site.inputs import site_jobs
from slurm_miso.simulator.whole_site.replay import simulate_site

__all__ = ["Site", "SiteFigures", "SiteJob", "SiteSchedule", "simulate_site", "site_jobs"]
