import pytest

from slurm_miso.config import Config
from slurm_miso.model.cluster import Cluster
from slurm_miso.model.ticket import OwnRequest, Ticket, read_ticket, write_ticket
from slurm_miso.slurm.accounting import Accounting
from slurm_miso.slurm.one_gpu_jobs import OneGpuJobs
from slurm_miso.slurm.one_gpu_listing import gpu_type_of, task_ids

NO_GPU = {"JobArrayID": "1", "NumTasks": "1"} | {f"tres-per-{it}": "" for it in ("node", "job", "task", "socket")}


@pytest.mark.parametrize(
    ("row", "gpu_type"),
    [
        ({}, None),
        ({"tres-per-node": "gres/gpu"}, ""),
        ({"tres-per-node": "gres:gpu:1,gres:lscratch:10"}, ""),
        ({"tres-per-job": "gres/gpu:A100:1"}, "a100"),
        ({"tres-per-task": "cpu=2,gres/gpu=1"}, ""),
        ({"tres-per-task": "gres/gpu=1", "NumTasks": "2"}, None),
        ({"tres-per-node": "gres/gpu:2"}, None),
        ({"tres-per-node": "gres/gpu:10"}, None),
        ({"tres-per-node": "gres/gpu:1", "tres-per-job": "gres/gpu:2"}, None),
        ({"tres-per-node": "gres/gpu:1g.10gb:1"}, None),
        ({"tres-per-node": "gres/shard:1"}, None),
        ({"tres-per-socket": "gres/gpu:1"}, None),
        ({"tres-per-node": "gres/gpu:1", "JobArrayID": "1+0"}, None),
    ],
)
def test_which_jobs_ask_for_one_whole_gpu(row, gpu_type):
    assert gpu_type_of(NO_GPU | row) == gpu_type


@pytest.mark.parametrize(
    ("shown", "ids"), [("7", "7"), ("7_3", "7_3"), ("7_[1-5:2,20%4]", "7_1 7_3 7_5 7_20"), ("7_[0-1%1]", "7_0 7_1")]
)
def test_an_arrays_tasks(shown, ids):
    assert list(task_ids(shown)) == ids.split()


def test_a_ticket_keeps_the_jobs_own_request():
    ticket = Ticket("any", 9, routed="a100", own=OwnRequest("gres/gpu:a100:1,gres/fs:2", "", "cpu=2", 300, 10))
    assert read_ticket(write_ticket(ticket, "the site's text")) == ticket


class LongQueue:
    """A shell whose Slurm has 10,000 waiting jobs. The first has a Comment that looks like the end of its row."""

    def __init__(self):
        self.calls = []

    def run(self, *command, **_):
        self.calls.append(command)
        if command[0] == "scontrol":
            return "#!/bin/sh\npython train.py\n" if "write" in command else "NumNodes=1 TimeMin=N/A Deadline=N/A"
        layout = next(it for it in command if it.startswith("--Format=")).removeprefix("--Format=")
        fields = [it.split(":", 1) for it in layout.split(",")]
        named = next((it.removeprefix("--jobs=") for it in command if it.startswith("--jobs=")), None)
        return "".join(self._line(job, fields) for job in ([named] if named else map(str, range(1, 10_001))))

    def _line(self, job, fields):
        facts = dict.fromkeys(("JobArrayID", "JobID", "ArrayJobID"), job)
        facts |= {"State": "PENDING", "Reason": "Priority", "Partition": "p", "tres-per-node": "gres/gpu:1"}
        facts |= dict.fromkeys(("UserID", "PriorityLong", "BatchFlag", "Requeue", "SubmitTime", "NumCPUs"), "1")
        facts |= {"Nice": "0", "RestartCnt": "0", "Comment": "\x1f\n~|" if job == "1" else "(null)"}
        return "".join(f"{facts.get(name, 'N/A')}{suffix}" for name, suffix in fields) + "\n"


def test_a_long_queue_costs_one_listing_and_a_few_scripts_in_a_tick():
    shell, config = LongQueue(), Config("/spool", pool={"n": [0]}, route_partitions=("p",))
    reader, cluster = OneGpuJobs(shell, Accounting(shell)), Cluster(0.0, (), {})
    assert [it.job.id for it in reader.queue(config, cluster, {}, users={1}).waiting] == ["1", "2", "3", "4"]
    assert len(shell.calls) == 1 + 4 * 3
    assert len(reader.queue(config, cluster, {}, users={1}).waiting) == 8
    assert not reader.queue(config, cluster, {}, users={2}).waiting
