import pytest

from slurm_miso.model.one_gpu_job import SiteTerms
from slurm_miso.model.script_verdict import ScriptVerdict
from slurm_miso.policies.routing.kept import kept
from slurm_miso.policies.routing.refusal import Rule
from slurm_miso.policies.routing.repeatable import repeatable

PASSES = ScriptVerdict()
ORDINARY = {"script": PASSES, "is_batch": True, "may_requeue": True}


def test_an_ordinary_job_passes_both():
    assert repeatable(**ORDINARY) is None and kept(PASSES, ()) is None


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"is_batch": False}, "not a batch job (rule: Repeatable). Use sbatch"),
        ({"is_batch": None}, "not a batch job"),
        ({"may_requeue": False}, "Submit it with --requeue"),
        ({"restarts": 1}, "it has been requeued"),
        ({"script": None}, "no node has tested the script"),
        ({"script": ScriptVerdict("line 2 runs `gunzip`")}, "line 2 runs `gunzip` (rule: Repeatable). Let the script"),
    ],
)
def test_repeatable(change, said):
    refusal = repeatable(**ORDINARY | change)
    assert refusal.rule is Rule.REPEATABLE and said in str(refusal)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"options": ("--exclusive", "--comment=whole-gpu")}, "its owner has asked for a whole GPU"),
        ({"options": ("--mem-per-gpu",)}, "(rule: Kept). Use --mem."),
        ({"options": ("--gres-flags=enforce-binding",)}, "its --gres-flags=enforce-binding would not mean the same"),
        ({"script": ScriptVerdict(why_not_kept="line 2 uses SLURM_JOB_GPUS")}, "line 2 uses SLURM_JOB_GPUS"),
        ({"site": SiteTerms(unbilled_partition="paid")}, "the partition paid bills for GPUs and not for slices"),
        ({"site": SiteTerms(limit="gres/gpu of QOS normal")}, "toward the limit on gres/gpu of QOS normal"),
        ({"site": SiteTerms(sets_cpus=True)}, "--cpus-per-task"),
        ({"site": SiteTerms(sets_ram=True)}, "DefMemPerGPU"),
    ],
)
def test_kept(change, said):
    refusal = kept(**{"script": PASSES, "options": ()} | change)
    assert refusal.rule is Rule.KEPT and said in str(refusal)
