"""Which account pays for the leases."""

import pytest

from slurm_miso.slurm.lease_account import LeaseAccounts

TREE = {"root": "", "science": "root", "physics": "science", "service": "science", "alone": "root"}


def accounts(given, *held, is_named=False, **terms):
    rows = [{"Account": name, "User": "", "ParentName": parent} for name, parent in TREE.items()]
    rows += [{"Account": "physics", "User": "ann"}, {"Account": "root", "User": "root"}]
    rows += [{"Account": name, "User": "lease", **terms} for name in (given, *held) if name]
    return LeaseAccounts("c", "lease", given, is_named, tuple(rows))


@pytest.mark.parametrize(
    ("account", "is_shared"),
    [("physics", True), ("science", True), ("service", True), ("alone", False), ("root", False)],
)
def test_an_account_is_shared_if_a_researcher_is_under_its_topmost_parent(account, is_shared):
    assert accounts(account).is_shared(account) == is_shared


@pytest.mark.parametrize(("named", "chosen"), [("alone", "alone"), ("physics", "slurm-miso")])
def test_a_named_account_is_kept_unless_researchers_would_pay(named, chosen):
    assert accounts(named, "slurm-miso", is_named=True).chosen == chosen


def test_the_new_account_has_no_shares_and_keeps_the_users_limits():
    assert [" ".join(it) for it in accounts("physics", MaxJobs="2", QOS="high,normal").commands()] == [
        "sacctmgr -i add account slurm-miso cluster=c parent=root fairshare=0",
        "sacctmgr -i add user lease cluster=c account=slurm-miso QOS=high,normal MaxJobs=2",
    ]
