"""Finds the options of a `gpu:1` job that would not keep their meaning on a slice."""

import re

from slurm_miso.model.one_gpu_job import OPT_OUT

# What `scontrol show job` prints for each. An owner's own text can add a match, and cannot hide one.
_SHOWN = {
    f"--comment={OPT_OUT}": rf"(?m)^ +(Admin)?Comment=.*{OPT_OUT}",
    # Slurm 26.05 has the second field on the same line, and says OverSubscribe=NO of ordinary jobs too.
    "--exclusive": r"(?m)^ +OverSubscribe=(NO|USER|MCS|TOPO)\b(?! Exclusive=)|\bExclusive=(?!NO\b)",
    "--cpus-per-gpu": r"\bCpusPerTres=\S",
    "--mem-per-gpu": r"\bMemPerTres=\S",
    "--ntasks-per-gpu": r"\bNtasksPerTRES=([2-9]|\d\d)",
    "--gpu-freq": r"\bTresFreq=\S",
    "--gpu-bind": r"\bTresBind=(?!gres/gpu:per_task:1\s)\S",  # that one comes with --gpus-per-task=1
    "--gres-flags=enforce-binding": r"\bGresEnforceBind=Yes",
    "--deadline": r"\bDeadline=(?!N/A)",
    "--time-min": r"\bTimeMin=(?!N/A)",
    "--nodes": r"\bNumNodes=(?!1(-1)?\s)|\bSpreadJob=Yes",
    "--nodelist of several nodes": r"\bReqNodeList=\S*[,\[]",
    "--licenses with a choice": r"\bLicenses=\S*\|",
}


def whole_gpu_options(shown: str) -> tuple[str, ...]:
    return tuple(option for option, pattern in _SHOWN.items() if re.search(pattern, shown))


def excluded_nodes(shown: str) -> str:
    """As Slurm has stored them. squeue would tidy the text."""
    found = re.search(r"(?m)^ +ReqNodeList=\S* ExcNodeList=(?!\(null\))(\S*)", shown)
    return found[1] if found else ""
