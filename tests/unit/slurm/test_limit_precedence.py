"""Slurm's order of precedence among limits. The listings have the shape that sacctmgr prints."""

import pytest

from slurm_miso.slurm.limits import parse_limits

QOS = """normal|||||||
small|||cpu=8,gres/mig=2||01:00:00||
pool||gres/mig=14|gres/mig=4|||gres/mig=7|
over|DenyOnLimit,OverPartQOS|gres/mig=1K|gres/mig=7||||gres/mig=21
"""
ASSOCIATIONS = """root|||||||
faculty|||root|gres/mig=70|||
lab|||faculty|gres/mig=28||gres/mig=3|2-00:00:00
lab|ann||||||
lab|ann|debug||gres/mig=1|||00:30:00
"""


def parsed(qos, associations, partition_qos):
    """The listings of this file leave out the last columns, which are empty."""
    return parse_limits(qos.replace("\n", "||||\n"), associations.replace("\n", "|||\n"), partition_qos)


LIMITS = parsed(QOS, ASSOCIATIONS, {"shared": "pool"})
LINEAGE = {"account lab": 28, "account faculty": 70}
POOL = {"QOS pool": 14, "QOS pool, user ann": 7}


@pytest.mark.parametrize(
    ("qos", "partitions", "totals", "most", "wall_s"),
    [
        pytest.param("normal", "main", LINEAGE, 3, 172800, id="every ancestor's total, and the nearest limit"),
        pytest.param("small", "main", LINEAGE, 2, 3600, id="a QOS comes before the association"),
        pytest.param("small", "shared", POOL, 3, 3600, id="the partition's QOS comes before the job's"),
        pytest.param(
            "over",
            "shared",
            {"QOS over": 1024, "QOS pool, user ann": 7, "QOS over, account lab": 21},
            3,
            172800,
            id="unless that has OverPartQOS",
        ),
        pytest.param(
            "normal", "debug", LINEAGE | {"user ann in account lab, partition debug": 1}, 1, 1800, id="by partition"
        ),
        pytest.param("normal", "main,shared", LINEAGE | POOL, 3, 172800, id="several partitions"),
    ],
)
def test_the_limits_that_bind(qos, partitions, totals, most, wall_s):
    binding = LIMITS.for_job("ann", "lab", qos, tuple(partitions.split(",")))
    assert (binding.totals, binding.most_compute, binding.max_wall_s) == (totals, most, wall_s)
    assert binding.charged_to >= LINEAGE.keys()


ON_GPUS = parsed(
    "normal||||||gres/gpu=2|\nsized||||||gres/gpu=2,gres/mig=28|\nnone|||gres/gpu=0||||\ntyped||gres/gpu:a100=1|||||\n",
    "root|||||||\nlab|||root|gres/gpu=8|||\nlab|ann||||||\n",
    {},
)


@pytest.mark.parametrize(
    ("qos", "own"),
    [
        pytest.param("normal", {"gres/gpu of QOS normal, user ann": 2}, id="a user's total"),
        pytest.param("sized", {}, id="the same setting names gres/mig"),
        pytest.param("none", {"gres/gpu of QOS none, for each job": 0}, id="no GPU at all"),
        pytest.param("typed", {}, id="one type"),
    ],
)
def test_the_limits_on_gpus_that_bind_a_slice(qos, own):
    assert ON_GPUS.on_gpus("ann", "lab", qos, ("main",)).totals == own | {"gres/gpu of account lab": 8}


def test_nothing_binds_a_job_without_limits():
    binding = LIMITS.for_job("bob", "root", "normal", ("main",))
    assert (binding.totals, binding.most_compute, binding.max_wall_s) == ({}, None, None)


@pytest.mark.parametrize(
    ("qos", "counts_slices", "named"),
    [
        pytest.param("q|||||||||||", True, "", id="none"),
        pytest.param("q|||gres/gpu=4||||||||", True, "", id="for each job"),
        pytest.param("q||||||gres/gpu=2|||||", True, "gres/gpu of QOS q", id="a user's total"),
        pytest.param("q||||||gres/gpu=2|||||", False, "", id="a total that need not cover slices"),
        pytest.param("q||||||||gres/gpu:a100=600|||", True, "gres/gpu:a100 of QOS q", id="a budget"),
        pytest.param("q|||||||||||gres/gpu=1", False, "gres/gpu of QOS q", id="a minimum"),
        pytest.param("q||||||gres/mig=7|||||", False, "gres/mig of QOS q", id="a limit that only slices have"),
    ],
)
def test_the_limits_that_keep_a_job_on_a_whole_gpu(qos, counts_slices, named):
    assert parse_limits(qos, "", {}).on_gres("ann", "lab", "q", ("main",), counts_slices=counts_slices) == named
