import logging
import signal
import threading
from contextlib import ExitStack
from pathlib import Path

import click

from slurm_miso.cli.options import config_option
from slurm_miso.config import load_config
from slurm_miso.daemon import identity
from slurm_miso.errors import MisoError
from slurm_miso.install.gres.live_nodes import resume_restarted_nodes
from slurm_miso.install.manifest import read_manifest
from slurm_miso.slurm.backend import connect


@click.command("daemon")
@config_option
@click.option("--policy", help="Instead of the configuration's.")
@click.option("--dry-run", is_flag=True, help="Print what would be done, and change nothing.")
@click.option("--once", is_flag=True, help="Stop after one tick.")
def command(config_path: Path, policy: str | None, dry_run: bool, once: bool) -> None:
    """Size, admit and resize MIG jobs. Runs on Slurm's controller."""
    submitter = identity.leave_root(load_config(config_path))
    # Only now, so that root runs no policy and none of its libraries.
    from slurm_miso.daemon.loop import Daemon, sole_instance
    from slurm_miso.daemon.settings import Settings

    settings = Settings.load(config_path, policy)
    config = settings.config
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    with ExitStack() as stack:
        if not dry_run:
            stack.enter_context(sole_instance(config))
            if not submitter:
                identity.check_can_submit_leases(config)
            _resume_nodes_that_install_drained(config_path)
        slurm = connect(config)
        slurm.shell.submitter = submitter
        daemon = Daemon(settings, slurm)
        tick = daemon.dry_tick if dry_run else daemon.tick
        if once:
            tick()
            return
        stopping = threading.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stopping.set())
        signal.signal(signal.SIGHUP, lambda *_: daemon.must_reload.set())
        if config.metrics_address and not dry_run:
            try:
                daemon.metrics.serve(config.metrics_address)
            except MisoError as error:
                logging.error("%s", error)  # jobs matter more
        logging.info("started, with the policy %s and %d GPUs, through %s", config.policy, len(config.managed), slurm)
        daemon.run(tick, stopping)


def _resume_nodes_that_install_drained(config_path: Path) -> None:
    """Otherwise they would wait until `install --edit-slurm` is run again."""
    try:
        manifest = read_manifest(config_path)
        if manifest and (nodes := resume_restarted_nodes(Path(manifest.slurm_conf))):
            logging.info("resumed %s: Slurm now runs with the new GRES", ",".join(nodes))
    except (MisoError, OSError) as error:
        logging.warning("could not resume the nodes that `install` drained: %s", error)
