import pytest

from slurm_miso.policies.routing.proved import highest_peak_mib, proved
from slurm_miso.policies.routing.refusal import Rule
from tests.unit.policies.routing.kinds import A100, evidence_of, run, runs, waiting


@pytest.mark.parametrize(
    ("watched", "peak_mib"),
    [
        pytest.param(runs(5), 2000, id="five equal peaks"),
        pytest.param([*runs(4), run(5, peak_mib=2200)], 2200, id="small peaks agree within 256 MiB"),
        pytest.param([*runs(4, peak_mib=10_000), run(5, peak_mib=11_000)], 11_000, id="large ones within a tenth"),
        pytest.param([*runs(5), run(6, peak_mib=400, seconds=20)], 2000, id="one was cancelled at its start"),
        pytest.param([*runs(5), run(6, peak_mib=900, profile="1g.5gb")], 2000, id="a slice's peak may be lower"),
        pytest.param([run(1, peak_mib=9000), *runs(32, first=2)], 2000, id="an old outlier is forgotten"),
    ],
)
def test_a_kind_is_proved(watched, peak_mib):
    proof = proved(evidence_of(watched), waiting(), A100)
    assert proof.peak_mib == peak_mib and proof.memory_mib > 1.25 * peak_mib


@pytest.mark.parametrize(
    ("watched", "words"),
    [
        pytest.param([], "0 of the 5", id="a new kind"),
        pytest.param(runs(4), "4 of the 5", id="four jobs"),
        pytest.param([*runs(4), *runs(9, first=5, profile="3g.20gb")], "4 of the 5", id="slices do not count"),
        pytest.param(runs(5, gpu="NVIDIA H200"), "0 of the 5", id="nor does another card"),
        pytest.param([*runs(4), run(5, peak_mib=400, seconds=20)], "4 of the 5", id="nor a job that was cut short"),
        pytest.param([*runs(5), run(6, peak_mib=2600)], "from 2,000 to 2,600 MiB", id="one peak is higher"),
        pytest.param([*runs(5), run(6, peak_mib=900)], "from 900 to 2,000 MiB", id="one is lower"),
        pytest.param([*runs(5), run(6, peak_mib=4000, profile="1g.5gb")], "to 4,000", id="one was higher on a slice"),
        pytest.param(runs(5, peak_mib=17_000), "no slice holds with a wide margin", id="it would only just fit"),
        pytest.param(runs(1, peak_mib=36_000), "no slice holds", id="one large job is reason enough"),
        pytest.param([run(1, needs_whole_gpu="graphics"), *runs(50, first=2)], "job 1 used graphics", id="graphics"),
    ],
)
def test_a_kind_is_not_proved(watched, words):
    refusal = proved(evidence_of(watched), waiting(), A100)
    assert refusal.rule is Rule.PROVED and words in refusal.why


def test_a_sweep_over_batch_sizes_is_proved_for_each_of_them():
    sweep = [(batch, seed) for batch in (16, 64) for seed in range(5)]
    evidence = evidence_of(
        run(number, f"train --seed {seed} --batch {batch}", peak_mib=100 * batch)
        for number, (batch, seed) in enumerate(sweep)
    )
    assert proved(evidence, waiting("train --seed 5 --batch 16"), A100).peak_mib == 1600
    assert proved(evidence, waiting("train --seed 5 --batch 64"), A100).peak_mib == 6400
    assert "peaks of its kind differ" in proved(evidence, waiting("train --seed 1 --batch 32"), A100).why


def test_an_array_is_proved_by_its_own_tasks_when_the_program_has_changed():
    evidence = evidence_of([*runs(5), *(run(task, job_id=f"9_{task}", peak_mib=6000) for task in range(10, 15))])
    assert proved(evidence, waiting(array="9"), A100).peak_mib == 6000
    assert proved(evidence, waiting(array="20"), A100).rule is Rule.PROVED


@pytest.mark.parametrize("size", A100.profiles[:-1], ids=lambda size: size.name)
def test_the_highest_peak_for_a_size_only_just_fits_it(size):
    proof = proved(evidence_of(runs(5, peak_mib=highest_peak_mib(size))), waiting(), A100)
    assert size.memory_mib - 2 <= proof.memory_mib <= size.memory_mib
