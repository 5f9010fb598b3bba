import pytest

from slurm_miso.simulator.advice import stretches
from slurm_miso.simulator.advice.arrangements import Arrangement, Run, replay
from slurm_miso.simulator.advice.site import Given, site_of
from slurm_miso.simulator.advice.stretches import Stretch, one_stretch, sample
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.traces.formats import read_history
from tests.unit.simulator.advice.histories import HEADER, job_rows
from tests.unit.simulator.advice.test_advise import LIGHT, advice


def waits_today_s(site, stretch):
    result = replay(Run(site, Setup(site.model, site.gpus), stretch, Arrangement("today")))
    return {job.job_id: job.queued_s for job in result.jobs}


@pytest.mark.parametrize(("busyness", "first"), [(0, 11), (0.5, 1), (1, 21)])
def test_busyness_chooses_the_stretch(tmp_path, busyness, first):
    lengths_s = [500] * 9 + [5000] + [10] * 10 + [9000] * 10
    (tmp_path / "h").write_text(HEADER + "".join(job_rows(n + 1, 100 * n, it) for n, it in enumerate(lengths_s)))
    stretch = one_stretch(site_of(read_history(tmp_path / "h"), Given(8), ()), 10, busyness)
    assert [int(job.id) for job in stretch.scored] == list(range(first, first + 10))


def test_a_stretch_waits_as_it_does_within_the_whole_history(site):
    crowded = site(3, count=200)
    stretch = one_stretch(crowded, 20, 1)
    whole, own = waits_today_s(crowded, Stretch(crowded.history)), waits_today_s(crowded, stretch)
    assert min(own.values()) > 3600 and own == pytest.approx({job.id: whole[job.id] for job in stretch.scored})
    assert len(stretch.watched) >= 5 and not {job.id for job in stretch.watched} & {job.id for job in stretch.warm_up}


def test_a_short_history_is_replayed_whole_and_a_long_one_gives_a_range(site, monkeypatch):
    crowded = site(2, count=40, gap_s=330, usage=LIGHT)
    assert sample(crowded) == [Stretch(crowded.history)]
    monkeypatch.setattr(stretches, "stretch_length", lambda _: 4)
    it = advice(crowded, sample(crowded))
    routed = it.rows[1]
    assert (it.jobs, it.replayed_jobs, len(routed.jct_changes)) == (40, 20, 5)
    assert min(routed.jct_changes) < routed.jct_change < max(routed.jct_changes) and "in 5 stretches" in it.findings[0]


def test_an_earlier_job_on_a_card_without_mig_teaches_routing_nothing(site):
    crowded = site(3, count=60, tres="gres/gpu:v100=1")
    stretch = one_stretch(crowded, 20, 1)
    result = replay(Run(crowded, Setup(crowded.model, 3), stretch, Arrangement("routed")))
    assert stretch.watched and result.figures["sliced"] == 0
