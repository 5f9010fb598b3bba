"""Nodes that fetch Slurm's configuration from the controller."""

import pytest

from tests.vm.cluster import CONFIG, on_each

pytestmark = [pytest.mark.vm, pytest.mark.timeout(1800)]


def restart_slurm(site):
    site.head.run("systemctl restart slurmctld")
    on_each(site.machines[1:], lambda node: node.run("systemctl restart slurmd"))
    site.wait_for_slurm()


def test_installing_edits_only_the_controllers_files(site):
    site.head.run("sed -i s/^SlurmUser/SlurmctldParameters=enable_configless\\\\nSlurmUser/ /etc/slurm/slurm.conf")
    for node in site.machines[1:]:
        node.run("""rm /etc/slurm/*.conf; echo 'SLURMD_OPTIONS="--conf-server head"' > /etc/default/slurmd""")
    restart_slurm(site)

    site.install_package([site.head, site.gpu1])
    install = "/opt/slurm-miso/bin/slurm-miso install"
    site.head.run(f"{install} --role controller --spool /shared/slurm-miso --spool-owner slurm --gpus gpu1:0")
    site.head.copy_to(site.gpu1, CONFIG)
    site.gpu1.run(f"{install} --role node")
    site.head.run("slurm-miso install --edit-slurm")
    restart_slurm(site)
    site.head.run("slurm-miso install --edit-slurm")
    assert "mig_slice" in site.head.run("scontrol show reservation")  # so that no MIG job starts before the daemon
    site.gpu1.run("slurm-miso node enable-mig")
    site.head.run("systemctl enable --now slurm-miso")

    opened = "sh -c 'echo $(gpus-that-open)/$SLURM_MISO_PROFILE'"
    assert site.gpu1.run(f"srun --quiet --gres=mig:3g.20gb {opened}", user="alice") == "2/3g.20gb"
    assert site.cpu1.run(f"srun --quiet -w gpu2 --gres=gpu:3 {opened}", user="bob") == "012/"
    assert site.doctor(site.gpu1) == set()
    assert site.gpu1.run("find /etc/slurm -name '*.conf' -o -name '*.lua'") == ""
    site.assert_no_node_is_out_of_service()
