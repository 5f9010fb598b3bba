"""Whatever comes in, our parsers give a value or their own error."""

import json
import re
from contextlib import suppress
from dataclasses import fields

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from slurm_miso import catalogue
from slurm_miso.config import Config, load_config
from slurm_miso.errors import MisoError
from slurm_miso.model import hostlist
from slurm_miso.model.messages import Report
from slurm_miso.model.sizes import floor_of
from slurm_miso.model.ticket import read_ticket, write_ticket
from slurm_miso.policies import make_policy
from slurm_miso.speed.estimator import Prior
from slurm_miso.spool.files import read_message
from slurm_miso.traces.mixes import MEASURED, read_mixes
from slurm_miso.traces.profiles import miso_curves, read_profiles
from tests.control.scene import CONFIG, LEFT, RIGHT, Scene

A100 = catalogue.gpu_model("A100-40GB")
ADAPTIVE = make_policy("adaptive", CONFIG.rules, Prior(miso_curves().values()))
fuzzed = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
ODD = ["", "-1", "0", "1e999", "nan", "9" * 30, "\x00", "\n", '"', ",", ";", "|", "[", "]", "=", "²", "\ufeff"]
VALUES = st.sampled_from(
    [0, 1, -1, 1e-9, 1e9, 10**15, 10**30, 0.5, True, "parked", "out_of_memory", "x" * 300, [], [[]]]
)


@st.composite
def spoilt(draw, text):
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(st.sampled_from(ODD)) + text[at + draw(st.integers(0, 8)) :]
    return text


@fuzzed
@given(spoilt("miso[v=1,ask=20gb,since=5,run=1,node=n,gpu=0,profile=7g.40gb,start=0,mps=50,left=9,pace=0.5,limit=60]"))
def test_a_ticket_that_is_read_can_be_written_and_read_again(comment):
    if ticket := read_ticket(comment):
        assert repr(read_ticket(write_ticket(ticket))) == repr(ticket)
        assert floor_of(ticket.ask, frozenset([A100])).memory_mib >= 0


@fuzzed
@given(spoilt("gpu[01-04,7],login[1-2]x[3]"))
def test_a_list_of_nodes(text):
    with suppress(ValueError):
        assert len(hostlist.expand(text)) <= hostlist.MAX_NAMES


@fuzzed
@given(st.lists(st.dictionaries(st.sampled_from([it.name for it in fields(Report)]), VALUES, max_size=3), max_size=4))
def test_p8_any_report_that_is_accepted_leaves_the_neighbour_its_floor(tmp_path, edits):
    scene = Scene()
    scene.plan = ADAPTIVE.plan
    scene.add("1", LEFT, limit_s=600)
    scene.add("2", RIGHT, ask="3")
    for edit in edits:
        message = {"run": 0, "sequence": 1, "can_save": True, "rate": 3, "rate_s": 60, "startup_s": 1, **edit}
        (tmp_path / "report").write_text(json.dumps({"version": 1, "message": message}))
        with suppress(MisoError):
            scene.reports["1"] = read_message(tmp_path / "report", Report, max_bytes=4096)
        assert "requeue 2" not in scene.tick()
        targets = (leg.target for move in scene.ledger.moves for leg in move.legs if leg.job_id == "2")
        assert all(A100.profile(place.profile).compute >= 3 for place in targets if place)


@fuzzed
@given(st.dictionaries(st.sampled_from([it.name for it in fields(Config)][1:]), VALUES, min_size=1, max_size=2))
def test_a_configuration_is_taken_or_one_of_its_keys_is_named(tmp_path, keys):
    (tmp_path / "c").write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in {"spool": "/s", **keys}.items()))
    try:
        assert load_config(tmp_path / "c").spool == "/s"
    except MisoError as error:
        assert any(key in str(error) for key in keys)


@pytest.mark.parametrize(
    ("sample", "read"),
    [(MEASURED, read_mixes), (MEASURED.with_name("profiles.csv"), lambda path: read_profiles(path, A100))],
    ids=["mixes", "profiles"],
)
@fuzzed
@given(st.data())
def test_a_table_is_read_or_its_file_is_named(tmp_path, sample, read, data):
    (tmp_path / "table").write_text(data.draw(spoilt("\n".join(sample.read_text()[:999].splitlines()[:4]))))
    try:
        assert read(tmp_path / "table")
    except MisoError as error:
        assert str(tmp_path / "table") in str(error)


@pytest.mark.slurm
def test_any_request_is_refused_or_gets_a_ticket(start_cluster):
    cluster = start_cluster(daemon=False)

    @settings(max_examples=120)
    @given(
        spoilt("mig:3g.20gb").filter(lambda text: "\x00" not in text),
        spoilt("a name").filter(lambda t: "\x00" not in t),
    )
    def submit(request, name):
        done = cluster.run(
            "sbatch", "--parsable", "-H", f"--gres={request}", f"--job-name={name}", "--wrap=true", check=False
        )
        if not done.returncode and "mig" in cluster.field(job := done.stdout.strip(), "tres-per-node"):
            assert read_ticket(cluster.field(job, "admin_comment")) and "mig_slice" in cluster.field(job, "Licenses")

    submit()
    assert not re.search("error.*lua", (cluster.layout.logs / "slurmctld.log").read_text())
