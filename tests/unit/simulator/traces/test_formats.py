import gzip
import json
import os

import pytest

from slurm_miso.errors import MisoError
from slurm_miso.simulator.traces.formats import read_history
from slurm_miso.simulator.traces.scaling import read_scalings
from slurm_miso.tables.rows import read_rows
from tests.helpers import miso
from tests.unit.simulator.traces.samples import HEADER, SAMPLES


@pytest.mark.parametrize("form", SAMPLES)
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: gzip.compress(text.encode()),
        lambda text: ("\ufeffMy jobs\n\n" + text.replace(",", ";").replace(".", ",")).replace("\n", "\r\n").encode(),
    ],
    ids=["plain", "gzip", "spreadsheet"],
)
def test_the_header_chooses_the_reader(tmp_path, form, save):
    (tmp_path / "trace").write_bytes(save(SAMPLES[form]))
    history = read_history(tmp_path / "trace")
    assert (history.format, [(it.gpus, it.duration_s) for it in history.records]) == (form, [(2, 60)])


def test_tiresias_may_use_spaces_and_come_through_a_pipe():
    done = miso("trace", "info", "/dev/stdin", "--json", input=SAMPLES["tiresias"].replace(",", " "))
    assert json.loads(done.stdout)["gpu_seconds"] == 120


def test_inference_is_known_by_its_application_and_not_its_name(tmp_path):
    (tmp_path / "trace").write_text(SAMPLES["deepboot"] + "infer-study,1,ncf,1,8,-1\nb,2,infer-bert-1,1,1,9\n")
    jobs = read_history(tmp_path / "trace").records
    assert [(it.is_inference, it.gpu_seconds) for it in jobs[1:]] == [(False, 0), (True, 9)]


def test_phillys_json_log_sums_the_attempts(tmp_path):
    def attempt(start, end):
        times = {"start_time": f"2017-10-01 00:{start}:00", "end_time": end and f"2017-10-01 00:{end}:00"}
        return times | {"detail": [{"ip": "m1", "gpus": ["gpu0", "gpu1"]}]}

    attempts = [attempt(10, 11), attempt(20, 22)], [attempt(10, None)], []
    jobs = [{"jobid": "a", "submitted_time": "2017-10-01 00:00:00", "attempts": it} for it in attempts]
    (tmp_path / "log").write_text(json.dumps(jobs))
    history = read_history(tmp_path / "log")
    assert (history.records[0].gpu_seconds, history.skipped) == (360, {"not ended": 1, "never ran": 1})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"a,b\n1,2\n", "line 1: not the header of a known trace"),
        (SAMPLES["philly"].encode("utf-16"), "not UTF-8"),
        (gzip.compress(SAMPLES["philly"].encode(), mtime=0)[:-12], "cut-off gzip"),  # the bytes are in the test's id
        (SAMPLES["philly"].replace("2017-01-01", "01/02/2017").encode(), "line 2: timestamp is '01/02/2017"),
        (SAMPLES["philly"].replace(",2,", ",2.5,").encode(), "line 2: num_gpus is 2.5, but must be a whole number"),
        (SAMPLES["tiresias"].encode() + b"Total,2,0,5,,60\n", "line 3: this looks like a row of totals"),
    ],
)
def test_a_bad_trace_gets_one_message(tmp_path, content, message):
    (tmp_path / "trace").write_bytes(content)
    with pytest.raises(MisoError, match=message):
        read_history(tmp_path / "trace")


@pytest.mark.parametrize("size", [300 << 20, 5 << 30])
def test_an_oversize_file_is_refused_unread(tmp_path, size):
    (tmp_path / "trace").write_text(SAMPLES["philly"] + "\n" * 20)
    os.truncate(tmp_path / "trace", size)
    with pytest.raises(MisoError, match="is larger than"):
        read_history(tmp_path / "trace")


def test_speedups_are_joined_by_straight_lines(tmp_path):
    (tmp_path / "curves").write_text("application,gpus,speedup,restart_s\nBert,2,1.8,\nbert,4,3,40\n")
    it = read_scalings(tmp_path / "curves")["bert"]
    assert (it.speedups, it.at(9), it.restart_s) == (pytest.approx((1, 1.8, 2.4, 3)), 3, 40)


def test_a_table_that_is_not_utf_8_is_refused_with_the_line(tmp_path):
    (tmp_path / "trace").write_bytes("job_id,submit_s\na,1\nmüller,2\n".encode("cp1252"))
    with pytest.raises(MisoError, match="line 3: this is not UTF-8"):
        list(read_rows(tmp_path / "trace", ["job_id"]))


@pytest.mark.parametrize("template", ['[{"x":%s}]', '{"x":%s}'], ids=["philly", "sacct"])
def test_deeply_nested_json_gets_a_message(tmp_path, template):
    (tmp_path / "deep").write_text(template % ("[" * 200_000 + "]" * 200_000))
    with pytest.raises(MisoError, match="is not"):
        read_history(tmp_path / "deep")


@pytest.mark.parametrize("start", [SAMPLES["philly"], HEADER], ids=["csv", "sacct"])
def test_millions_of_blank_lines_get_a_message(tmp_path, start):
    (tmp_path / "blank").write_bytes(gzip.compress(start.encode() + b"\n" * 11_000_000))
    with pytest.raises(MisoError, match=r"more than [\d,]+ (blank )?lines"):
        read_history(tmp_path / "blank")


@pytest.mark.parametrize("policy", ["adaptive", "whole", "blox:fifo"])
def test_a_job_too_short_for_the_clock_is_replayed_as_a_millisecond(tmp_path, policy):
    (tmp_path / "t.csv").write_text("job_id,submit_s,duration_s,workload\n0,1700000000,1e-9,gnn_256\n")
    done = miso("simulate", "--trace=t.csv", "--gpus=1", f"--policy={policy}", "--out=out", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert [row.number("duration_s") for row in read_rows(tmp_path / "out/jobs.csv", ["duration_s"])] == [0.001]
