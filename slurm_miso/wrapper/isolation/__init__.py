"""Runs a program for `rehearse` or `calibrate` so that it reads the user's files but cannot change them.

In a mount namespace of its own every file system is read-only, and overlay mounts send writes to a temporary directory.
This guards against accidents. It is not a security boundary.
"""

from slurm_miso.wrapper.isolation.files import files_under
from slurm_miso.wrapper.isolation.process import Interrupted, Outcome, run_isolated
from slurm_miso.wrapper.isolation.workspace import Workspace, temporary_workspace

__all__ = ["Interrupted", "Outcome", "Workspace", "files_under", "run_isolated", "temporary_workspace"]
