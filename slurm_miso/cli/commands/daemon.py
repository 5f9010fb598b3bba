import logging
import signal
import threading
from contextlib import ExitStack
from pathlib import Path

import click

from slurm_miso.cli.options import config_option
from slurm_miso.config import load_config
from slurm_miso.daemon.loop import Daemon, sole_instance
from slurm_miso.policies import make_policy, require_live
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.speed.estimator import Prior
from slurm_miso.traces.profiles import miso_curves


@click.command("daemon")
@config_option
@click.option("--policy", help="Instead of the configuration's.")
@click.option("--dry-run", is_flag=True, help="Print what would be done, and change nothing.")
@click.option("--once", is_flag=True, help="Stop after one tick.")
def command(config_path: Path, policy: str | None, dry_run: bool, once: bool) -> None:
    """Size, admit and resize MIG jobs. Runs on Slurm's controller."""
    config = load_config(config_path).with_policy(policy)
    planner = make_policy(require_live(config.policy), config.rules, Prior(miso_curves().values()))
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    with ExitStack() as stack:
        if not dry_run:
            stack.enter_context(sole_instance(config))
        daemon = Daemon(config, SlurmCommands(), planner)
        tick = daemon.dry_tick if dry_run else daemon.tick
        if once:
            tick()
            return
        stopping = threading.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stopping.set())
        logging.info("started, with the policy %s and %d GPUs", config.policy, len(config.managed_gpus()))
        daemon.run(tick, stopping)
