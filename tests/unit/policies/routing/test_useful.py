import pytest
from msgspec.structs import replace

from slurm_miso.policies.routing.refusal import Rule
from slurm_miso.policies.routing.useful import Host, useful

FULL = Host("n1", gpus=4, cpus=64, ram_mib=256_000)
LARGE = Host("n2", gpus=4, cpus=128, ram_mib=1_000_000)


@pytest.mark.parametrize(
    ("cpus", "ram_mib", "hosts", "wanted_gpus", "nodes"),
    [
        pytest.param(4, 8000, [FULL, LARGE], 2, {"n1", "n2"}, id="two jobs wait"),
        pytest.param(16, 8000, [FULL, LARGE], 9, {"n2"}, id="only where a fifth job has its CPUs"),
        pytest.param(4, 64_000, [FULL, LARGE], 9, {"n2"}, id="and its RAM"),
        pytest.param(4, 64_000, [replace(FULL, ram_mib=0)], 9, {"n1"}, id="Slurm counts no memory"),
        pytest.param(4, 8000, [replace(FULL, has_room_now=True), LARGE], 1, {"n1"}, id="a lone job can start now"),
        pytest.param(16, 8000, [replace(FULL, has_room_now=True)], 9, {"n1"}, id="so can a wide one"),
    ],
)
def test_a_slice_is_useful(cpus, ram_mib, hosts, wanted_gpus, nodes):
    assert useful(cpus, ram_mib, hosts, wanted_gpus) == nodes


@pytest.mark.parametrize(
    ("cpus", "hosts", "wanted_gpus", "words"),
    [
        pytest.param(4, [replace(FULL, free_gpus=3, has_room_now=True)], 3, "a free GPU for every job", id="no queue"),
        pytest.param(4, [FULL], 1, "no other job waits", id="a lone job would start no sooner"),
        pytest.param(16, [FULL], 9, "CPUs and RAM", id="four such jobs fill the node anyway"),
    ],
)
def test_a_slice_would_start_nobody_sooner(cpus, hosts, wanted_gpus, words):
    refusal = useful(cpus, 8000, hosts, wanted_gpus)
    assert refusal.rule is Rule.USEFUL and words in refusal.why
