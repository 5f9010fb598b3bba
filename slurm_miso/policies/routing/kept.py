"""Kept: on a slice, the job's bill, its limits, its cores and its variables keep their meaning."""

from collections.abc import Sequence

from slurm_miso.model.one_gpu_job import OPT_OUT, SiteTerms
from slurm_miso.model.script_verdict import ScriptVerdict
from slurm_miso.policies.routing.refusal import Refusal, Rule

_REMEDIES = {
    "--cpus-per-gpu": "Use --cpus-per-task.",
    "--mem-per-gpu": "Use --mem.",
    "--ntasks-per-gpu": "Use --ntasks.",
    "--nodes": "Ask for --nodes=1.",
}


_NO_TERMS = SiteTerms()


def kept(script: ScriptVerdict | None, options: Sequence[str], site: SiteTerms = _NO_TERMS) -> Refusal | None:
    """`options` are those of `slurm.gpu_options`."""
    if f"--comment={OPT_OUT}" in options:
        remedy = f"To allow a slice, leave out --comment={OPT_OUT} and SLURM_MISO_ROUTE=off."
        return Refusal(Rule.KEPT, "its owner has asked for a whole GPU", remedy)
    if options:
        remedy = _REMEDIES.get(options[0], "Leave that out, if the job can do without it.")
        return Refusal(Rule.KEPT, f"its {options[0]} would not mean the same on a slice", remedy)
    if script and script.why_not_kept:
        return Refusal(Rule.KEPT, script.why_not_kept, "A program finds its GPU without that variable.")
    if site.sets_cpus:
        return Refusal(Rule.KEPT, "its CPUs come with its GPU (DefCpuPerGPU)", "Give it a --cpus-per-task.")
    if site.sets_ram:
        return Refusal(Rule.KEPT, "its RAM comes with its GPU (DefMemPerGPU)", "Give its script an #SBATCH --mem.")
    if site.unbilled_partition:
        why = f"the partition {site.unbilled_partition} bills for GPUs and not for slices"
        return Refusal(Rule.KEPT, why, "An administrator can give gres/mig a weight.")
    if site.limit:
        why = f"Slurm would not count a slice toward the limit on {site.limit}"
        return Refusal(Rule.KEPT, why, "Ask for a slice with --gres=mig.")
    return None
