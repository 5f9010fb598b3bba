"""Slurm's --constraint expressions."""

import pytest

from slurm_miso.daemon.control.slurm_rules.node_choice import satisfies


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        ("", True),
        ("a&b", True),
        ("a&c", False),
        ("c|b", True),
        ("[c|d]", False),
        ("c&(a|b)", False),
        ("(a&c)|b*1", True),
    ],
)
def test_constraints(constraint, expected):
    assert satisfies({"a", "b"}, constraint) is expected
