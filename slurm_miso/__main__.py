import os
import signal
import sys


def _search_own_packages_first() -> None:
    """An environment module may put packages that were built for another Python on PYTHONPATH."""
    if not sys.flags.ignore_environment:
        entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        foreign = set(map(os.path.abspath, entries))
        sys.path.sort(key=lambda entry: entry in foreign)


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        # Before the slow imports, or a warning from Slurm at this moment would kill the wrapper.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    _search_own_packages_first()
    from slurm_miso import cli

    cli.main(prog_name="slurm-miso")


if __name__ == "__main__":
    main()
