import signal
import sys


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        # Before the slow imports, or a warning from Slurm at this moment would kill the wrapper.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    from slurm_miso import cli

    cli.main(prog_name="slurm-miso")


if __name__ == "__main__":
    main()
