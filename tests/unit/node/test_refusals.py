"""The node itself keeps a GPU whole under an unsafe setting, and gives a borrowed one back as it was."""

import re

import pytest

from slurm_miso.model.geometry import Place
from slurm_miso.model.lease import LeaseState
from slurm_miso.model.ticket import Assignment, Ticket, write_ticket
from slurm_miso.node.records import boot_id
from tests.unit.node.test_hooks import MODELS, Node
from tests.unit.node.test_leases import OFF, PoolNode

A100, H100 = MODELS.index("A100-40GB"), MODELS.index("H100-80GB")
IN_USER_NAMESPACES = "SlurmdParameters=contain_spank\nNamespaceType=namespace/linux\n"


@pytest.fixture
def node(tmp_path):
    return PoolNode(tmp_path)


def edit(path, old, new):
    path.write_text(re.sub(old, new, path.read_text(), count=1))


def refused(node):
    assert not node.hook("sync")
    return {gpu.index: gpu.problem for gpu in node.spool.read_node("n").gpus if gpu.is_refused}


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("cgroup.conf", "yes", "no", "ConstrainDevices=yes"),
        ("cgroup.conf", "^", "CgroupPlugin=disabled\n", "ConstrainDevices=yes"),
        ("slurm.conf", "task/cgroup", "task/affinity", "task/cgroup"),
        ("slurm.conf", "^", IN_USER_NAMESPACES, "contain_spank"),
        ("gres.conf", "^", "AutoDetect=full\n", "AutoDetect=full"),
    ],
)
def test_no_gpu_is_lent_under_an_unsafe_setting_of_slurm(node, name, old, new, cause):
    (node.directory / "namespace.yaml").write_text('defaults:\n  clone_ns_flags:\n    - "CLONE_NEWUSER"\n')
    before = (node.directory / name).read_text()
    edit(node.directory / name, old, new)
    assert cause in node.borrow(gpu=H100) and node.mode(H100) == OFF and node.give_back()
    assert [cause in why for why in refused(node).values()] == [True] * len(MODELS)
    (node.directory / name).write_text(before)
    assert not refused(node) and not node.borrow(gpu=H100)


def test_an_ampere_card_is_lent_only_on_request_and_never_in_a_virtual_machine(node):
    for index in (A100, H100):
        node.emulator.pass_through("n", index)
    assert list(refused(node)) == [A100] and "virtual machine" in node.borrow(gpu=A100) and node.give_back()
    edit(node.directory / "conf", "pool_ampere = true", "")
    assert [MODELS[index] for index in refused(node)] == ["A100-40GB", "A100-80GB", "A30"]
    assert "pool_ampere = true" in node.borrow(gpu=1) and node.mode(1) == OFF and node.give_back()
    assert not node.borrow(gpu=H100)


def test_a_dedicated_gpu_beside_a_whole_one_keeps_its_jobs_and_takes_no_more(tmp_path):
    node = Node(tmp_path)
    node.environment["SLURM_CONF"] = str(tmp_path / "slurm.conf")
    (tmp_path / "slurm.conf").write_text("NodeName=n\n")
    assert not refused(node) and not node.prolog("1", "3g.20gb", 4)
    (tmp_path / "slurm.conf").write_text("NodeName=n Gres=gpu:1\n")
    assert "ConstrainDevices=yes" in refused(node)[0] and "ConstrainDevices=yes" in node.prolog("2", "2g.10gb", 0)
    assert node.slices() == [("1", "3g.20gb", 4, "ready")] and not node.hook("epilog", job="1")


@pytest.mark.parametrize(("links", "is_in_fabric", "cause"), [(10, True, "10 of the 12"), (12, False, "fabric")])
def test_a_gpu_is_kept_until_its_nvlinks_are_back(node, links, is_in_fabric, cause):
    node.emulator.connect("n", 0, links=12, is_in_fabric=True)
    assert not node.borrow()
    node.emulator.connect("n", 0, links=links, is_in_fabric=is_in_fabric)
    assert not node.give_back() and (node.mode(), node.report().lease.state) == (OFF, LeaseState.RETURNING)
    edit(node.directory / "node/slices.json", r'"mode_restored_s":[\d.]+', '"mode_restored_s":-1000.0')
    assert not node.give_back() and node.report().lease.state is LeaseState.STUCK and cause in node.report().lease.note
    node.emulator.connect("n", 0, links=12, is_in_fabric=True)
    assert node.give_back()


def test_a_link_that_is_still_down_after_a_reboot_does_not_keep_the_gpu(node):
    node.emulator.connect("n", 0, links=12, is_in_fabric=True)
    assert not node.borrow()
    node.emulator.connect("n", 0, links=0, is_in_fabric=False)
    edit(node.directory / "node/slices.json", boot_id(), "an earlier boot")
    assert not node.hook("boot") and (node.mode(), node.report().lease) == (OFF, None)


def test_the_drivers_accounting_mode_comes_back_after_a_lease(node):
    node.emulator.turn_accounting_on("n", 0)
    assert not node.borrow() and not node.emulator.has_accounting("n", 0)
    assert node.give_back() and node.emulator.has_accounting("n", 0)


@pytest.mark.parametrize(
    ("gpu", "whole", "part", "cap"), [(A100, "7g.40gb", "1g.5gb", 14), (H100, "7g.80gb", "1g.10gb", 100)]
)
def test_no_job_on_hopper_gets_an_mps_cap_whatever_its_ticket_says(tmp_path, gpu, whole, part, cap):
    node = Node(tmp_path)
    ticket = Ticket("any", 1, assignment=Assignment(0, Place("n", gpu, whole, 0, shared=True, cap=14, part=part)))
    assert not node.hook("prolog", f"1|1|0|{write_ticket(ticket)}", job="1")
    assert re.search(rf"THREAD_PERCENTAGE={cap}\b", (tmp_path / "node/1.env").read_text())
    assert node.spool.read_node("n").gpus[gpu].model.allows_mps_caps == (cap < 100)
