"""Failing GPUs, sleeping nodes, Slurm's settings, NFS's errors and reused job ids."""

import errno
import os
from dataclasses import replace

import pytest

from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.messages import SliceFailure
from slurm_miso.model.ticket import Assignment, Ticket
from slurm_miso.model.ticket_copy import TicketCopy
from slurm_miso.slurm import listings
from slurm_miso.spool import files
from tests.unit.daemon.control.scene import NODE, WHOLE, Scene


def test_each_failure_doubles_a_gpus_rest_although_its_job_has_left_the_queue():
    scene, rests = Scene(), []
    for number in range(3):
        scene.failures += (SliceFailure(str(number), 0, 0, "no slice"),)
        scene.tick()
        assert not scene.snapshot.gpus[0].open
        rests.append(round(scene.ledger.resting["n/0"] - scene.now_s))
        scene.tick(after_s=rests[-1] + 1)
        assert scene.snapshot.gpus[0].open
    assert rests == [60, 120, 240]
    scene.tick(after_s=3900)
    assert scene.ledger.gpu_failures["n/0"].count == 0


def test_a_start_without_a_slice_is_not_a_restart():
    scene = Scene()
    scene.add("1", WHOLE)
    scene.requeued("1")
    scene.failures = (SliceFailure("1", 0, 0, "no slice"),)
    scene.tick()
    assert (scene.jobs["1"].run, scene.seen["1"].restarts) == (1, 0)


def test_a_refused_job_is_left_out_of_the_plan_for_longer_each_time():
    scene = Scene()
    scene.add("1")
    for rest_s in 60, 120:
        scene.edit_results = {"1": "Invalid account"}
        scene.tick()
        scene.edit_results = {}
        scene.tick(after_s=rest_s - 1)
        assert not scene.seen
        scene.tick(after_s=2)
        assert scene.seen


def test_an_admission_is_not_withdrawn_while_its_node_boots():
    scene = Scene()
    scene.add("1", WHOLE)
    scene.edit("1", state=State.PENDING, gated=False)
    scene.node = replace(NODE, booting=True)
    assert scene.tick() + scene.tick(after_s=600) == []
    scene.node = NODE
    assert (scene.tick(after_s=30), scene.tick(after_s=31)) == ([], ["withdraw 1"])


@pytest.mark.parametrize(
    ("state", "usable"),
    [
        ("idle+cloud+powered_down", True),
        ("mixed+not_responding+powering_up", True),
        ("idle+not_responding", False),
        ("idle+powering_down", False),
        ("down+powered_down", False),
        ("idle+drain+powered_down", False),
    ],
)
def test_a_node_is_usable_if_slurm_would_wake_it(state, usable):
    row = {"NodeList": "n", "StateComplete": state, "CPUsState": "0/1/0/1"}
    line = "".join(row.get(name, "1") + listings.SEPARATOR for name in listings.NODE_FIELDS) + "\n"
    assert listings.parse_nodes(line, ())[0]["n"].usable == usable


def test_the_requeue_delay_follows_slurms_settings():
    expiry = {"AuthInfo": "socket=/s,cred_expire=1200"}
    settings = {}, expiry, expiry | {"SchedulerParameters": "defer,requeue_delay=5"}
    assert list(map(listings.requeue_delay_s, settings)) == [120, 1200, 5]


@pytest.mark.parametrize("may_rebill", [True, False])
def test_a_bill_is_corrected_unless_slurm_forbids_it(may_rebill):
    scene = Scene()
    scene.add("1", WHOLE, gated=False, run=1)
    ticket = scene.jobs["1"].ticket
    scene.edit("1", ticket=replace(ticket, assignment=Assignment(1, WHOLE)))
    scene.cluster_facts = {"bills_slices": True, "may_rebill": may_rebill}
    assert scene.tick() == ["gate 1", *["rebill 1"] * may_rebill]


def test_a_file_that_nfs_calls_stale_is_opened_again(tmp_path, monkeypatch):
    files.write_message(tmp_path / "it", 7)
    errors, read = [OSError(errno.ESTALE, "Stale file handle")] * 2, os.read

    def stale_at_first(*arguments):
        if errors:
            raise errors.pop()
        return read(*arguments)

    monkeypatch.setattr(os, "read", stale_at_first)
    assert files.read_message(tmp_path / "it", int, max_bytes=99) == 7


def test_a_file_system_may_refuse_o_direct(tmp_path, monkeypatch):
    open_file = os.open

    def refuse_after_opening(path, flags, *arguments, **options):
        descriptor = open_file(path, flags & ~os.O_DIRECT, *arguments, **options)
        if flags & os.O_DIRECT:
            os.close(descriptor)
            raise OSError(errno.EINVAL, "Invalid argument")
        return descriptor

    monkeypatch.setattr(os, "open", refuse_after_opening)
    files.write_message(tmp_path / "it", 7)
    assert files.read_message(tmp_path / "it", int, max_bytes=99) == 7
    assert [it.name for it in tmp_path.iterdir()] == ["it"]


def test_a_copy_is_not_given_to_a_later_job_with_the_same_id():
    job = SlurmJob("1", Ticket("3", 900), uid=5, submitted_s=900)
    copy = TicketCopy.of(job)
    assert copy.ticket_of(job) == copy.ticket_of(replace(job, run=1, submitted_s=950)) == job.ticket
    assert copy.ticket_of(replace(job, submitted_s=950)) is copy.ticket_of(replace(job, uid=6)) is None
    assert TicketCopy.of(replace(job, run=2)).ticket_of(replace(job, run=1)) is None
