"""`slurm-miso run` puts this folder on PYTHONPATH, so that any Python can import `slurm_miso.job` and no more."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[1])]

if __name__ == "__main__":  # `python -m slurm_miso` finds this file in place of the package
    import runpy

    runpy.run_path(str(Path(__path__[0], "__main__.py")), run_name="__main__")
