"""Tells the user's own files from those of the system, of libraries and of slurm-miso."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
from typing import Any, Iterator

from slurm_miso.job._folders import RECORDS_PREFIX

_SYSTEM = r"^/(dev|proc|sys|run|etc|usr/(bin|lib|lib64|share)|var/(cache|lib|run))(/|$)"
_CACHES = r"/(__pycache__|\.cache|\.git|\.triton|\.nv|torchinductor_[^/]*|pymp-[^/]*|wandb)(/|$)|\.lock$"
_CREDENTIALS = r"/(\.ssh|\.aws|\.netrc|\.config/gcloud)(/|$)"  # they may be renewed while a job runs
_INSTALLED = r"/(site|dist)-packages(/|$)"
_NOT_THE_USERS = re.compile("|".join((_SYSTEM, _CACHES, _CREDENTIALS, _INSTALLED, re.escape(f"/{RECORDS_PREFIX}"))))

STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OUR_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_temporary: list[str] = []  # the latest folders that this process has got from `tempfile`
_own_work = threading.local()


@contextlib.contextmanager
def for_ourselves() -> Iterator[None]:
    """In this block it is slurm-miso that uses the files. It sees them as they are, and the use is not recorded."""
    before, _own_work.is_active = is_for_ourselves(), True
    try:
        yield
    finally:
        _own_work.is_active = before


def is_for_ourselves() -> bool:
    return getattr(_own_work, "is_active", False)


def absolute(path: Any) -> str:
    """Empty for a descriptor. Links are not resolved, which would hide a change to one."""
    try:
        return os.path.abspath(os.fsdecode(path))
    except (TypeError, OSError):
        return ""


def is_installed(path: str) -> bool:
    """Whether it is part of a package other than ours."""
    return bool(re.search(_INSTALLED, path)) and not path.startswith(_OUR_PACKAGE)


def is_users(path: str) -> bool:
    return bool(path) and not _NOT_THE_USERS.search(path) and not path.startswith((STANDARD_LIBRARY, _OUR_PACKAGE))


def is_temporary(path: str) -> bool:
    return path.startswith(tuple(_temporary))


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "tempfile.mkdtemp":
        _temporary.append(absolute(arguments[0]))
        del _temporary[:-64]


sys.addaudithook(_on_audit_event)
