"""Exports with what ssh, a shell, jobstats and slurm-miso itself add to them."""

import base64
import gzip
import json

import pytest

from slurm_miso.errors import MisoError
from slurm_miso.simulator.traces.formats import read_history
from tests.unit.simulator.traces.samples import HEADER, row

EXPORT = f"{HEADER}\n{row('1')}\n{row('2', end=9)}\n"
COMMAND = "sacct -P --format JobID,JobName,Submit,Start,End,State,AllocTRES"
JOB = {
    "job_id": 7,
    "time": {"submission": 5, "start": 10, "end": 70, "limit": {"set": True, "number": 30}},
    "state": {"current": "COMPLETED"},
    "tres": {"allocated": [{"type": "gres", "name": "gpu", "count": 1}]},
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "history").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_history(tmp_path / "history")

    return read


def jobstats(**node):
    summary = {"gpus": 1, "nodes": {"n1": {"cpus": 4, **node}}, "total_time": 60}
    return "JS1:" + base64.b64encode(gzip.compress(json.dumps(summary).encode())).decode()


SESSIONS = {
    "ssh -t": lambda text: (text + "Connection to login.example.org closed.\n").replace("\n", "\r\n"),
    "two terminals": lambda text: text.replace("\n", "\r\r\n"),
    "long banner": lambda text: "* Welcome | to the cluster *\n" * 80 + text + "logout\n",
    "banner that names columns": lambda text: "Give your JobID, State and Start time in tickets.\n" + text,
    "prompts": lambda text: f"[ada@login1 ~]$ {COMMAND}\n{text}[ada@login1 ~]$ \n",
    "continued command": lambda text: f"$ sacct -P \\\n>  --format JobID,Submit,Start\n{text}(base) ada@l1:~$ exit\n",
    "script": lambda text: (
        f"Script started\n\x1b]0;ada\x07\x1b[32mada@l1\x1b[0m$ {COMMAND}\n\x1b[?2004l{text}Script done\n"
    ),
}


@pytest.mark.parametrize("session", SESSIONS)
@pytest.mark.parametrize("export", [EXPORT, json.dumps({"jobs": [JOB]}, indent=2) + "\n"], ids=["text", "json"])
def test_what_a_login_adds_changes_nothing(read, session, export):
    clean, history = read(export), read(SESSIONS[session](export))
    assert clean.records and (history.records, history.skipped, history.notes) == (clean.records, {}, [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"Welcome\n" + gzip.compress(EXPORT.encode()), "login banner"),
        (gzip.compress(EXPORT.encode()) + b"Connection to login closed.\r\n", "ssh -t"),
        (EXPORT.encode("utf-16"), "PowerShell"),
        ("Welcome\nbash: sacct: command not found\n", "command not found"),
        (f"{HEADER}\nsacct: error: Problem talking to the database\n", "Problem talking to the database"),
        (f"{HEADER}\n{row(name='a|b', submit='Ystday 08:10')}", "SLURM_TIME_FORMAT"),
        (EXPORT.partition("\n")[2], "--noheader"),
        (f"{HEADER}\n{row(submit='2025-03-01', start='2025-03-01', end='2025-03-01')}", "SLURM_TIME_FORMAT"),
    ],
    ids=lambda it: it if isinstance(it, str) and len(it) < 20 else "",
)
def test_an_export_that_cannot_be_read_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(MisoError, match=cause):
        read(content)


def test_a_dropped_connection_is_reported(read):
    history = read(EXPORT + "client_loop: send disconnect: Broken pipe\n")
    assert len(history.records) == 2 and "may be incomplete. Line 4" in history.notes[0]


def test_leases_are_not_users_work(read):
    slices = row("2", tres="gres/mig=3")
    history = read(f"{HEADER}\n{row('1', 'slurm-miso-lease')}\n{slices}\n")
    assert ([it.id for it in history.records], history.skipped) == (["2"], {"slurm-miso's lease": 1})
    assert not history.notes and "Add JobName" in read(f"{HEADER.replace('JobName', 'User')}\n{slices}\n").notes[0]
    assert not read(json.dumps({"jobs": [JOB | {"name": "slurm-miso-lease"}]})).records


def test_slices_beside_gpus_that_slurm_does_not_record_name_the_setting(read):
    history = read(f"{HEADER}\n{row('1', tres='cpu=1')}\n{row('2', tres='gres/mig=3')}\n")
    assert "AccountingStorageTRES" in history.notes[0]


def test_jobstats_gives_the_peak_memory_and_the_average_use_of_all_runs(read):
    def stats(gib, use):
        return jobstats(gpu_used_memory={"3": gib * 2**30}, gpu_utilization={"3": use})

    rows = [
        f"{row('1', end=4, state='REQUEUED')}|{stats(2, 10)}",
        f"{row('1', submit=4, start=5, end=6)}|{stats(1, 50)}",
        f"{row('2')}|{jobstats(gpu_used_memory={'0': 2**30})}",
        f"{row('3')}|{stats(1, 0)}",
        f"{row('4')}|JS1:Short",
        f"{row('5')}|{stats(1, 10)[:60]}+",
    ]
    history = read("\n".join([HEADER + "|AdminComment", *rows]))
    found = [(it.memory_mib, it.mean_use) for it in history.records]
    assert found == [(2048, pytest.approx(0.2)), (1024, None), (1024, 0), (None, None), (None, None)]
    assert "summary of 1 run is cut off" in history.notes[0]
    [job] = read(json.dumps({"jobs": [JOB | {"comment": {"administrator": stats(2, 10)}}]})).records
    assert (job.memory_mib, job.mean_use, job.limit_s) == (2048, pytest.approx(0.1), 1800)


@pytest.mark.parametrize(
    ("column", "typed", "limit_s"),
    [("TimelimitRaw", "90", 5400), ("Timelimit", "1-00:00:00", 86400), ("Timelimit", "UNLIMITED", None)],
)
def test_time_limits_and_nodes(read, column, typed, limit_s):
    [job] = read(f"{HEADER}|{column}\n{row(tres='gres/gpu=16,node=2')}|{typed}").records
    assert (job.limit_s, job.nodes) == (limit_s, 2)
