import pytest

from slurm_miso import catalogue


@pytest.mark.parametrize("name", ["tesla_v100", "V100S", "t4", "a10g", "a40", "l40s", "rtx_a6000", "mi300a", "p40"])
def test_a_card_without_mig_is_known_by_a_sites_name_for_it(name):
    assert catalogue.lacks_mig(name)


@pytest.mark.parametrize("name", [*catalogue.listings(), "", "nvidia_a100-sxm4-40gb", "rtx_pro_6000", "gh200", "p4d"])
def test_a_card_with_mig_is_not_taken_for_one_without(name):
    assert not catalogue.lacks_mig(name)


@pytest.mark.parametrize(
    ("product", "gib", "names"),
    [
        ("NVIDIA GH200 480GB", 95.6, "1g.12gb 2g.24gb 3g.48gb 4g.48gb 7g.96gb"),
        ("NVIDIA H20", 95.6, "1g.12gb 2g.24gb 3g.48gb 4g.48gb 7g.96gb"),
        ("NVIDIA GH200 144G HBM3e", 143.4, "1g.18gb 2g.36gb 3g.72gb 4g.72gb 7g.144gb"),
        ("NVIDIA B300 SXM6 AC", 268.6, "1g.34gb 2g.67gb 3g.135gb 4g.135gb 7g.269gb"),
        ("NVIDIA RTX PRO 5000 Blackwell", 47.8, "1g.24gb 2g.48gb"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 95.6, "1g.24gb 2g.48gb 4g.96gb"),
        ("NVIDIA Graphics Device", 64, "1g.8gb 2g.16gb 3g.32gb 4g.32gb 7g.64gb"),
    ],
)
def test_a_card_that_is_out_of_mig_mode_is_expected_to_have_nvidias_profiles(product, gib, names):
    model = catalogue.likely_model(product, round(gib * 1024))
    assert [it.name for it in model.profiles] == names.split()
    assert 0.95 < model.whole.memory_mib / (gib * 1024) <= 1 and model.profiles[0].max_count == model.whole.compute
    assert len(model.profiles[0].starts) == model.whole.compute
