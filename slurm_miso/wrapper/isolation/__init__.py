"""Runs a program for `rehearse` or `calibrate` so that it reads the user's files but cannot change them.

In a mount namespace of its own every file system is read-only, and overlay mounts send writes to a temporary directory.
This guards against accidents. It is not a security boundary.

A directory of another user or group, or one with a mount point below it, is overlaid only if `--isolate`, the
command, the environment or a link in the working directory names it. An automounted directory must be named likewise,
or be mounted already. Setuid programs do not gain their privileges.
"""

from slurm_miso.wrapper.isolation.files import files_under
from slurm_miso.wrapper.isolation.process import Interrupted, Outcome, run_isolated
from slurm_miso.wrapper.isolation.workspace import Workspace, temporary_workspace

__all__ = ["Interrupted", "Outcome", "Workspace", "files_under", "run_isolated", "temporary_workspace"]
