"""What the daemon publishes for users, and what becomes of the files and wrappers of an earlier release."""

import os
import stat

import pytest

from slurm_miso.config import Config
from slurm_miso.daemon.control.reconcile import Decision
from slurm_miso.daemon.control.tick import TickInput
from slurm_miso.daemon.publisher import Publisher
from slurm_miso.model.actions import SendInstruction
from slurm_miso.model.cluster import Cluster
from slurm_miso.model.daemon_status import Event, EventLog
from slurm_miso.model.ledger import Ledger
from slurm_miso.model.messages import Instruction, Phase
from slurm_miso.model.privacy import Privacy
from slurm_miso.model.ticket_copy import TicketCopy
from slurm_miso.spool.files import read_message, write_message
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.sweeper import Sweeper
from tests.unit.daemon.control.scene import LEFT, RIGHT, WHOLE, Scene

PRIVATE = Privacy.of({"PrivateData": "cloud,jobs,reservations"})


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("behind whole-GPU job 12_3, as job 7 is", "behind whole-GPU job (hidden), as job 7 is"),
        ("jobs 7, 8 have slices on it", "jobs (hidden) have slices on it"),
        ("into the reservation acme.v2. Give it a --time", "into a reservation. Give it a --time"),
        ("the reservation mine has no node", "the reservation mine has no node"),
        ("it gives the job 3g.20gb", "it gives the job 3g.20gb"),
    ],
)
def test_a_text_names_only_the_readers_own_jobs_and_reservation(text, shown):
    assert PRIVATE.censored(text, "7".__eq__, "mine") == shown
    assert Privacy.of({"PrivateData": "none"}).censored(text) == text


def test_a_wrapper_is_not_told_whose_job_called_its_move_off():
    scene = Scene()
    scene.cluster_facts = {"privacy": PRIVATE}
    scene.add("1", WHOLE, uid=1)
    scene.add("2", uid=2)
    scene.tick(("1", LEFT), ("2", RIGHT))
    scene.says("1", Phase.SAVING)
    del scene.jobs["2"]
    assert scene.tick() == ["stay 1"] and scene.instructions["1"].reason.startswith("job (hidden) has ended")
    assert scene.tick() == []


@pytest.mark.parametrize("is_old", [True, False])
def test_only_a_wrapper_of_an_earlier_release_gets_its_instruction_in_public(tmp_path, is_old):
    scene, spool = Scene(), Spool(tmp_path)
    spool.create()
    spool.create_job_dir(os.getuid(), "1")
    scene.add("1", WHOLE)
    scene.says("1", Phase.RUNNING, reads_own_directory=not is_old)
    scene.tick(("1", LEFT))
    (sent,) = (it for it in scene.actions if isinstance(it, SendInstruction))
    spool.write_instruction(os.getuid(), "1", sent.instruction, in_public=sent.in_public)
    assert spool.read_instruction(os.getuid(), "1") == sent.instruction
    assert read_message(tmp_path / "orders/1.json", Instruction, max_bytes=999) == (
        sent.instruction if is_old else None
    )


def test_an_earlier_releases_files_become_private_and_owners_keep_their_event_logs(tmp_path):
    spool, uid, events = Spool(tmp_path), os.getuid(), (Event(5, "Started"),)
    for name in ("stories", "tickets"):
        (tmp_path / name).mkdir(0o755)
    write_message(tmp_path / "stories/7.json", EventLog(1, events))
    write_message(tmp_path / "tickets/7.json", TicketCopy(uid, 0, 1, ""))
    write_message(tmp_path / "controls.json", {})
    spool.create()
    assert not any(
        stat.S_IMODE((tmp_path / it).stat().st_mode) & 0o077 for it in ("stories", "tickets", "controls.json")
    )

    spool.create_job_dir(uid, "7")
    publisher = Publisher(Config(str(tmp_path), state_dir=str(tmp_path)), spool)
    publisher.publish(TickInput(Cluster(9, (), {})), Decision(Ledger(), (), (), {}, False), "")
    assert spool.views.read_event_log("7").events == events
    Sweeper(spool).sweep({"8"}, event_logs_before_s=float("inf"))
    assert spool.views.read_event_log("7") is None


def test_an_event_from_before_a_user_had_a_directory_reaches_them(tmp_path):
    spool, event = Spool(tmp_path), Event(5, "Started")
    spool.create()
    publisher = Publisher(Config(str(tmp_path), state_dir=str(tmp_path)), spool)
    publisher.log_event("7", 1, os.getuid(), event)
    spool.create_job_dir(os.getuid(), "7")
    publisher.publish(TickInput(Cluster(9, (), {})), Decision(Ledger(), (), (), {}, False), "")
    assert spool.views.read_event_log("7").events == (event,)
