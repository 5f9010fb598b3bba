"""Python runs this file as it starts, because `slurm-miso run` puts its folder first on PYTHONPATH.

It lets an unmodified program be resumed as it first started, and then runs the sitecustomize that it has hidden.
Any Python may read it, so it keeps to syntax that all of them know.
"""

import os
import sys


def _prepare_for_resizing():
    # type: () -> None
    if "SLURM_MISO_SOCKET" not in os.environ or sys.version_info < (3, 8):
        return
    import slurm_miso.job  # noqa: F401 - it tells the wrapper what the program reads

    if "SLURM_MISO_SIGNAL" not in os.environ:
        from slurm_miso.job._resume import automatic, startup

        if startup.observe():
            automatic.install()


def _run_the_hidden_sitecustomize():
    # type: () -> None
    here = os.path.dirname(__file__)
    path, ours = sys.path[:], sys.modules.pop(__name__)
    sys.path[:] = [folder for folder in path if folder != here]
    try:
        __import__(__name__)
    except ImportError as error:
        if __name__ not in str(error):
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        sys.path.insert(path.index(here), here)


try:
    _prepare_for_resizing()
finally:
    _run_the_hidden_sitecustomize()
