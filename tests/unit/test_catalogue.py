import pytest

from slurm_miso import catalogue


@pytest.mark.parametrize("name", ["tesla_v100", "V100S", "t4", "a10g", "a40", "l40s", "rtx_a6000", "mi300a", "p40"])
def test_a_card_without_mig_is_known_by_a_sites_name_for_it(name):
    assert catalogue.lacks_mig(name)


@pytest.mark.parametrize("name", [*catalogue.listings(), "", "nvidia_a100-sxm4-40gb", "rtx_pro_6000", "gh200", "p4d"])
def test_a_card_with_mig_is_not_taken_for_one_without(name):
    assert not catalogue.lacks_mig(name)
