"""Checks that `gpu:1` jobs can get slices, and says why they stay on whole GPUs if they cannot."""

import glob
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from slurm_miso.install.doctor.context import CheckContext
from slurm_miso.install.doctor.findings import Findings, failed, warning
from slurm_miso.install.doctor.settings import REINSTALL
from slurm_miso.model.one_gpu_job import OLDEST_SLURM
from slurm_miso.slurm.accounting import bills_only_gpus, enforces_limits, has_database, read_partitions
from slurm_miso.slurm.listings import release

_GPU_VARIABLE = re.compile("SLURM_JOB_GPUS|CUDA_VISIBLE_DEVICES")


def routing(context: CheckContext) -> Findings:
    """jobs that ask for one GPU can be given slices"""
    config, partitions = context.config, read_partitions(context.slurm.shell)
    if release(context.settings) < OLDEST_SLURM:
        yield warning(
            "gpu:1 jobs stay on whole GPUs, since Slurm before 23.02 makes a job wait for a GRES that it has given up",
            "Upgrade Slurm. Static MIG names and --gres=mig work as they are.",
        )
    if "lua" not in context.settings.get("CliFilterPlugins", ""):
        yield failed("CliFilterPlugins does not include lua, so `srun --gpus=1` fails in a routed job", REINSTALL)
    yield from _unknown("route_partitions", config.route_partitions, [it["PartitionName"] for it in partitions])
    if has_database(context.settings):
        yield from _unknown("route_qos", config.route_qos, _listed(context, "qos", "Name"))
        yield from _unknown("route_accounts", config.route_accounts, _listed(context, "account", "Account"))
    for name in (it["PartitionName"] for it in partitions if bills_only_gpus(it)):
        if config.route_qos or config.route_accounts or {"*", name} & {*config.route_partitions}:
            yield warning(
                f"the partition {name} bills for gres/gpu but not for gres/mig, so its gpu:1 jobs stay on whole GPUs, "
                "and a static MIG name is free",
                "Add GRES/mig=W to its TRESBillingWeights, where W is a seventh of a whole GPU's weight.",
            )
    if enforces_limits(context.settings):
        yield from _limits(context)
    yield from _scripts_that_name_gpus(context)


def _scripts_that_name_gpus(context: CheckContext) -> Findings:
    for setting, path in context.settings.items():
        if re.fullmatch(r"(Prolog|Epilog)(\[\d+\])?", setting) and _GPU_VARIABLE.search(_text_of(path)):
            yield warning(
                f"the site's {setting} reads SLURM_JOB_GPUS or CUDA_VISIBLE_DEVICES, which Slurm sets for a lease "
                "and not for the jobs on its slices",
                "`slurm-miso status --json` has the job of each slice.",
            )


def _text_of(pattern: str) -> str:
    texts = []
    for path in glob.glob(pattern.strip()):  # noqa: PTH207 - Slurm takes an absolute pattern
        with suppress(OSError):
            texts.append(Path(path).read_text(errors="replace"))
    return "\n".join(texts)


def _listed(context: CheckContext, entity: str, fields: str) -> list[str]:
    show = "sacctmgr", "--noheader", "--parsable2", "show"
    return context.slurm.shell.run(*show, entity, f"format={fields}").splitlines()


def _unknown(key: str, names: Iterable[str], known: Iterable[str]) -> Findings:
    for name in sorted({*map(str.lower, names)} - {"*", *map(str.lower, known)}):
        yield warning(f"{key} names {name}, which Slurm does not know", "Correct the name.")


def _limits(context: CheckContext) -> Findings:
    for line in _listed(context, "qos", "Name,MinTRES,GrpTRES,MaxTRESPU,MaxTRESPA,GrpTRESMins"):
        name, least, *totals = line.split("|")
        if re.search(r"gres/gpu\S*=[1-9]", least):
            yield warning(
                f"the QOS {name} requires gres/gpu, so its gpu:1 jobs stay on whole GPUs, and a job with a static MIG "
                "name never starts",
                "Move that rule to your job_submit.lua, which sees a request as it was typed.",
            )
        elif context.config.gpu_limits_cover_slices and any("gres/gpu" in it for it in totals):
            yield warning(
                f"the QOS {name} limits gres/gpu, which counts no slice, so its gpu:1 jobs stay on whole GPUs",
                "If slices need not count toward such limits, set gpu_limits_cover_slices = false.",
            )
