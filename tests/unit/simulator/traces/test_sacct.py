import json

import pytest

from slurm_miso.errors import MisoError
from slurm_miso.simulator.traces.formats import read_history
from slurm_miso.simulator.traces.records import Slice
from slurm_miso.simulator.traces.sacct.tres import allocation_in
from tests.helpers import miso
from tests.unit.simulator.traces.samples import HEADER, at, row


@pytest.fixture
def read(tmp_path):
    def read(*rows, header=HEADER):
        (tmp_path / "history").write_bytes("\n".join([header, *rows, ""]).encode("utf-8", "surrogateescape"))
        return read_history(tmp_path / "history")

    return read


@pytest.mark.parametrize(
    ("tres", "gpus", "share"),
    [
        ("gres/gpu:a100=2,gres/gpu=2", 2, 2),
        ("gres/gpu=2,mem=4G", 2, 2),
        ("gres/gpu:a100=2,gres/gpu:v100-32=1", 3, 3),
        ("gres/gpumem=40G,gres/gpuutil=90,cpu=4", 0, 0),
        ("gres/gpu:nvidia_h200_nvl_4g.71gb=1", 1, 4 / 7),
        ("gres/gpu:1g.10gb=2,gres/gpu=2", 2, 2 / 7),
        ("gres/gpu:a30_2g.12gb=1", 1, 1 / 2),
        ("gpu:nvidia_h200_nvl_4g.71gb:2(S:0)", 2, 8 / 7),
        ("gpu:2080:3(S:0,1)", 3, 3),
        ("gpu:4", 4, 4),
        ("cpu=1,gres/mig=3", 1, 3 / 7),
    ],
)
def test_gpus_are_counted_once_and_a_slice_as_its_share(tres, gpus, share):
    it = allocation_in(tres)
    assert (it.gpus, it.share) == (gpus, pytest.approx(share))


def test_steps_add_no_gpus_but_give_memory_and_utilisation(read):
    history = read(
        row() + "|",
        row("1.extern") + "|gres/gpumem=0,gres/gpuutil=0",
        row("1.0") + "|cpu=00:01:00,gres/gpumem=1.5G,gres/gpuutil=35",
        row("2") + "|",
        row("2.batch") + "|gres/gpumem=0,gres/gpuutil=0",
        header=HEADER + "|TRESUsageInMax",
    )
    assert [(it.gpu_seconds, it.memory_mib, it.utilisation) for it in history.records] == [
        (60, 1536, 0.35),
        (60, None, None),
    ]


def test_a_history_with_no_gpu_tres_names_the_setting(read):
    history = read(row(tres="cpu=2"))
    assert "AccountingStorageTRES" in miso("trace", "info", history.path).stdout
    refused = miso("advise", history.path)
    assert refused.returncode == 1 and "AccountingStorageTRES" in refused.stderr


@pytest.mark.parametrize("order", [1, -1])
def test_the_runs_of_a_requeued_job_are_one_job(read, order):
    runs = [
        row(submit=0, start=1, end=8, state="REQUEUED", tres="gres/gpu:1g.5gb=1"),
        row(submit=8, start=10, end=24, state="PREEMPTED", tres="gres/gpu:3g.20gb=1"),
        row(submit=24, start=25, end=26, state="NODE_FAIL"),
        row(submit=26, start=30, end=32),
    ]
    history = read(*(runs + runs[1:2])[::order])
    [job] = history.records
    assert (history.jobs, job.wait_s, job.duration_s, job.slice) == (1, 60, 24 * 60, Slice(3 / 7, 20))
    assert job.gpu_seconds == pytest.approx((1 + 6 + 1 + 2) * 60)


def test_a_requeued_job_that_waits_again_has_not_ended(read):
    history = read(row(state="REQUEUED"), row(submit=2, start="Unknown", end="Unknown", state="PENDING", tres=""))
    assert (history.records, history.skipped) == ([], {"not ended": 1})


def test_an_id_that_comes_round_again_is_another_job(read):
    later = [f"2025-09-01T00:0{minute}:00" for minute in range(3)]
    assert len(read(row(), row("1", "y", *later)).records) == 2


@pytest.mark.parametrize("name", ["a|b", "a\nb", "a|b\n\nc|", "caf\udce9", '"', "x\ny|7"])
@pytest.mark.parametrize("is_last", [False, True])
def test_a_name_that_breaks_its_row_costs_no_job(read, name, is_last):
    if is_last:
        history = read(*(f"{row(n)}|{name}" for n in "123"), header=HEADER.replace("JobName", "User") + "|JobName")
    else:
        history = read(row("1"), row("2", name), row("3"))
        assert not history.skipped
    assert [(it.id, it.duration_s) for it in history.records] == [("1", 60), ("2", 60), ("3", 60)]


def test_a_row_that_is_lost_is_reported_with_its_line(read):
    history = read(row("1"), "2|x|2025-03-01T10", row("3"), row("4", start="soon"), row("5"))
    assert [it.id for it in history.records] == ["1", "3", "5"]
    assert "2 unreadable row (line 3, 5)" in miso("trace", "info", history.path).stdout


def test_words_in_time_fields(read):
    history = read(
        row("1", start="None", state="CANCELLED by 1001", tres="") + "|Partition_Limit",
        row("2_[0-9%2]", start="Unknown", end="Unknown", state="PENDING", tres="") + "|UNLIMITED",
        row("3", end="Unknown", state="RUNNING") + "|60",
        row("4_1", state="CANCELLED by 0") + "|60",
        header=HEADER + "|Timelimit",
    )
    assert (history.jobs, history.skipped, len(history.records)) == (4, {"never ran": 2, "not ended": 1}, 1)


def test_elapsed_is_believed_when_the_clocks_change(read):
    night = row("1", "x", "2025-10-26T02:40:00", "2025-10-26T02:50:00", "2025-10-26T02:10:00")
    assert read(night + "|00:20:00", header=HEADER + "|Elapsed").records[0].duration_s == 1200


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda line: line + "|", id="parsable"),
        pytest.param(lambda line: line.replace("|", ","), id="commas"),
        pytest.param(lambda line: line.replace("|", "|#") + "\r", id="long delimiter"),
        pytest.param(lambda line: ";".join(f'"{cell}"' for cell in line.split("|")), id="spreadsheet"),
        pytest.param(lambda line: "|".join(line.split("|")[::-1]), id="other order"),
    ],
)
def test_an_export_reads_alike_however_it_was_made(read, save):
    rows = row("1"), row("2", end=9, tres="cpu=1,gres/gpu:a100=4,mem=1G")
    clean = read(*rows).records
    history = read(save(rows[0]), "", save(HEADER), save(rows[1]), header="\ufeffMarch\n" + save(HEADER))
    assert (history.records, history.skipped) == (clean, {}) and len(clean) == 2


def test_an_export_without_submit_says_what_it_assumes(read):
    history = read(f"1|{at(1)}|{at(3)}|gres/gpu=1", header="JobIDRaw|Start|End|AllocTRES")
    assert (history.records[0].wait_s, "no column Submit" in history.notes[0]) == (0, True)


def test_json_joins_runs_and_reads_the_steps(read):
    def run(start, state):
        used = [{"type": "gres", "name": "gpumem", "count": 2**31}, {"type": "gres", "name": "gpuutil", "count": 20}]
        return {
            "job_id": 7,
            "time": {"submission": start - 5, "start": {"set": True, "number": start}, "end": start + 50},
            "state": {"current": [state]},
            "tres": {"allocated": [{"type": "gres", "name": "gpu:a100", "count": 2}]},
            "steps": [{"tres": {"requested": {"max": used}}}],
        }

    [job] = read(header=json.dumps({"jobs": [run(1000, "REQUEUED"), run(2000, "COMPLETED")]})).records
    assert (job.submit_s, job.gpu_seconds, job.memory_mib, job.utilisation) == (995, 200, 2048, 0.2)


@pytest.mark.parametrize(
    ("header", "line", "message"),
    [
        (HEADER.replace("Alloc", "Req"), row(), "line 1: no column AllocTRES"),
        ("JobID    JobName    State", "1  x  COMPLETED", "Export with --parsable2"),
        (HEADER, row(submit="01/03/2025 10:00"), "line 2: '01/03/2025 10:00' is not a time"),
        ('{"jobs": [{"job_id": 1', "", "is not what sacct --json writes"),
        (HEADER, "x" * 2**21, "has a line of over"),
    ],
    ids=lambda it: it[:20],
)
def test_a_bad_export_gets_one_message(read, header, line, message):
    with pytest.raises(MisoError, match=message):
        read(line, header=header)


def test_ids_that_a_spreadsheet_gave_a_point_are_not_read_as_no_jobs(read):
    with pytest.raises(MisoError, match="only job steps"):
        read(row("1.0"), row("2.0"))


@pytest.mark.parametrize("time", ["2024-11-13-08-10-00", "2024-11-13_08-10", "Ystday 08:10", "Wed 11-13 08:10"])
def test_a_time_in_another_format_names_the_variable_that_causes_it(read, time):
    with pytest.raises(MisoError, match=r"line 2: .*SLURM_TIME_FORMAT=standard"):
        read(row(submit=time, start=time, end=time))


def test_elapsed_seconds_with_a_thousands_separator_are_not_read_as_a_fraction(read):
    def with_elapsed(typed):
        return read(f"1;{at(0)};{typed};gres/gpu=1", header="JobID;Start;ElapsedRaw;AllocTRES")

    assert [with_elapsed(typed).records[0].duration_s for typed in ("3600", "3600.0", "3600.000")] == [3600] * 3
    for typed in ("3.600", "3,600", "1.036.800"):
        with pytest.raises(MisoError, match="thousands separator"):
            with_elapsed(typed)
