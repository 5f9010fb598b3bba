import pytest

from slurm_miso.model.ticket import OwnRequest, Ticket, read_ticket, write_ticket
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
