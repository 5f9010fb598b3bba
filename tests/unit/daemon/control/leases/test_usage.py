"""How much of the leases' time was used."""

from slurm_miso.slurm.lease_usage import LeaseUsage, lease_usage


def test_leased_time_is_unused_where_no_slice_of_its_node_covers_it():
    leases = [("a", 0, 7200, 0), ("b", 0, 3600, 0)]
    jobs = [("a", 0, 3600, 7), ("a", 3600, 9000, 3), ("b", 0, 3600, 1), ("c", 0, 3600, 7)]
    assert lease_usage(leases, jobs, {"a": 7, "b": 4}) == LeaseUsage(2, 3, round(4 / 7 + 3 / 4, 6))
