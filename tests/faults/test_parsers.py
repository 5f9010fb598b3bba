"""Whatever comes in, our parsers give a value or their own error."""

import json
import math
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
from slurm_miso.policies.speed.estimator import Prior
from slurm_miso.simulator.traces.formats import read_history
from slurm_miso.simulator.traces.mixes import MEASURED, read_mixes
from slurm_miso.simulator.traces.profiles import miso_curves, read_profiles
from slurm_miso.simulator.workload import in_order
from slurm_miso.slurm import listings
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.spool.files import read_message
from tests.unit.daemon.control.scene import CONFIG, LEFT, RIGHT, Scene
from tests.unit.simulator.traces.samples import HEADER, SAMPLES, row

A100 = catalogue.gpu_model("A100-40GB")
ADAPTIVE = make_policy("adaptive", CONFIG.rules, Prior(miso_curves().values()))
fuzzed = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
ODD = ["", "-1", "0", "1e999", "nan", "9" * 30, "\x00", "\n", '"', ",", ";", "|", "[", "]", "=", "²", "\ufeff", "\x1f"]
VALUES = st.sampled_from(
    [0, 1, -1, 1e-9, 1e9, 10**15, 10**30, 0.5, True, "parked", "out_of_memory", "x" * 300, [], [[]]]
)


@st.composite
def spoilt(draw, text):
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(st.sampled_from(ODD)) + text[at + draw(st.integers(0, 8)) :]
    return text


def typable(text):
    return spoilt(text).filter(lambda typed: "\x00" not in typed)


@fuzzed
@given(spoilt("miso[v=1,ask=20gb,since=5,run=1,node=n,gpu=0,profile=7g.40gb,start=0,mps=50,left=9,pace=0.5,limit=60]"))
def test_a_ticket_that_is_read_can_be_written_and_read_again(comment):
    if ticket := read_ticket(comment):
        assert repr(read_ticket(write_ticket(ticket))) == repr(ticket)
        assert floor_of(ticket.request, frozenset([A100])).memory_mib >= 0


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


TRACES = {
    **SAMPLES,
    "sacct": "\n".join([HEADER, row(), row("1.batch"), row("2_3", "a|b", tres="gres/gpu:a100_1g.5gb=1")]),
    "sacct-json": '{"jobs": [{"job_id": 1, "time": {"submission": 1, "start": 2, "end": 9}, '
    '"state": {"current": ["COMPLETED"]}, "tres": {"allocated": [{"type": "gres", "name": "gpu", "count": 1}]}}]}',
    "slurm-miso": "job_id,submit_s,duration_s,workload\n0,0,60,bert_2\n",
}


@pytest.mark.parametrize("form", TRACES)
@fuzzed
@given(st.data())
def test_a_trace_gives_jobs_that_can_be_replayed_or_its_file_is_named(tmp_path, form, data):
    (tmp_path / "trace").write_text(data.draw(spoilt(TRACES[form])))
    try:
        jobs = in_order(read_history(tmp_path / "trace"))
        assert all(job.gpus > 0 and 0 < job.duration_s < math.inf and 0 <= job.submit_s < math.inf for job in jobs)
    except MisoError as error:
        assert str(tmp_path / "trace") in str(error)


@pytest.mark.slurm
def test_slurms_listings_are_read_or_refused(start_cluster):
    cluster = start_cluster(daemon=False)
    cluster.submit("true", "--time=5", "--mem=1M", "--array=1-2")
    slurm = SlurmCommands(cluster.environment)
    slurm.shut_gate()
    readers = {
        ("squeue", "-hr", "-O", listings.format_of(listings.JOB_FIELDS)): lambda text: listings.jobs_of(
            listings.rows_of(text, listings.JOB_FIELDS)
        ),
        ("sinfo", "-hN", "-O", listings.format_of(listings.NODE_FIELDS)): lambda text: listings.parse_nodes(text, [])[
            0
        ],
        ("scontrol", "-o", "show", "reservation"): listings.parse_reservations,
    }
    printed = {command: slurm.shell.run(*command) for command in readers}
    assert [len(read(printed[command])) for command, read in readers.items()] == [2, 1, 1]

    @fuzzed
    @given(st.sampled_from(list(readers)), st.data())
    def read_spoilt(command, data):
        try:
            assert len(readers[command](data.draw(spoilt(printed[command])))) <= 2
        except MisoError as error:
            assert command[0] in str(error)

    read_spoilt()


@pytest.mark.slurm
def test_any_request_is_refused_or_gets_a_ticket(start_cluster):
    cluster = start_cluster(daemon=False)

    free_text, accepted = ["job-name", "comment", "account", "constraint", "exclude", "licenses", "reservation"], set()

    @settings(max_examples=160)
    @given(st.just("mig") | typable("mig:3g.20gb"), st.sampled_from(free_text), typable("n1"))
    def submit(request, option, text):
        done = cluster.run(
            "sbatch", "--parsable", "-H", f"--gres={request}", f"--{option}={text}", "--wrap=true", check=False
        )
        if not done.returncode and "mig" in cluster.field(job := done.stdout.strip(), "tres-per-node"):
            assert read_ticket(cluster.field(job, "admin_comment")) and "mig_slice" in cluster.field(job, "Licenses")
            accepted.add(job)

    submit()
    assert accepted and {job.id for job in SlurmCommands(cluster.environment).cluster().jobs} == accepted
    assert not re.search("error.*lua", (cluster.layout.logs / "slurmctld.log").read_text())
