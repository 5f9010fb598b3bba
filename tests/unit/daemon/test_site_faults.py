"""The daemon's reading of a real site: sleeping nodes, Slurm's delays, NFS and reused job ids."""

import errno
import os
from dataclasses import replace

import pytest

from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.ticket import Ticket
from slurm_miso.model.ticket_copy import TicketCopy
from slurm_miso.slurm import listings
from slurm_miso.spool import files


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
