"""Each check, with the thing that it checks broken on a real cluster. Accounting's is in test_accounting.py."""

import json
import re
import time
from contextlib import contextmanager

import pytest
from msgspec.structs import replace

from slurm_miso.install.doctor import machine
from slurm_miso.spool.layout import Spool

pytestmark = pytest.mark.slurm
NVML_NO_PERMISSION = 4


def findings(cluster, *options):
    done = cluster.run("slurm-miso", "doctor", "--json", "--no-job", *options, check=False)
    wrong = [it for it in json.loads(done.stdout)["checks"] if it["status"] in ("failed", "warning")]
    assert all(it["fix"] for it in wrong) and done.returncode == any(it["status"] == "failed" for it in wrong)
    return [f"{it['status']} {it['check']}: {it['finding']}" for it in wrong]


def assert_named(cluster, *patterns):
    """Those, and nothing else."""
    found = findings(cluster)
    assert len(found) == len(patterns) and all(map(re.match, patterns, found)), "\n".join(found)


@contextmanager
def edited(path, *pairs):
    before = text = path.read_text()
    for old, new in pairs:
        text, count = re.subn(old, new, text, count=1)
        assert count
    path.write_text(text)
    yield
    path.write_text(before)


@contextmanager
def with_mode(path, mode):
    before = path.stat().st_mode
    path.chmod(mode)
    yield
    path.chmod(before)


def test_slurms_settings(cluster):
    assert_named(cluster)
    broken = [
        *(
            "JobSubmitPlugins=",
            "CliFilterPlugins=",
            "Licenses=mig_slice:2",
            "SchedulerParameters=bf_licenses,bf_max_job_user=20",
        ),
        *(
            "SelectType=select/linear",
            "SelectTypeParameters=CR_Memory",
        ),
    ]
    changes = [(rf"(?m)^{line.partition('=')[0]}=.*", line * (not line.endswith("="))) for line in broken]
    with (
        edited(cluster.layout.slurm_conf, *changes, ("Gres=mig:g0:7", "Gres=mig:g0:4"), ("^", "JobRequeue=0\n")),
        edited(cluster.layout.directory / "gres.conf", (r"(.*slice[456] .*\n){3}", "")),
    ):
        cluster.run("slurm-miso", "sandbox", "restart")
        assert_named(
            cluster,
            *(
                "failed gate: JobSubmitPlugins does not include lua",
                "warning gate: CliFilterPlugins",
                "failed gate: there are 2",
            ),
            *("failed scheduler: default_queue_depth is 100,", "warning scheduler: bf_max_job_user is 20"),
            "failed scheduler: bf_licenses",
            *("warning scheduler: .*batch_sched_delay", "failed scheduler: SelectType"),
            *("warning requeue: JobRequeue", "warning requeue: JobFileAppend"),
            "failed gres-counts: n1 has Gres=mig:4, but its managed GPUs have 7",
        )


def test_keys_that_the_gpus_or_the_node_cannot_meet(cluster):
    keys = 'policy = "static"\nstatic_layout = [4, 4]\nkept_sizes = [7, 1]\ndefault_memory = "500gb"\n'
    with edited(cluster.layout.config_path, ("^", keys + 'after_create = ["/nowhere"]\n')):
        named = (f"failed configuration: {key} = " for key in ("static_layout", "kept_sizes", "default_memory"))
        assert_named(cluster, *named, "warning configuration: after_create names /nowhere")
        assert "cannot be cut 4,4" in cluster.run("slurm-miso", "reload", check=False).stderr
        assert cluster.ended(cluster.submit("true")) == "COMPLETED"


def test_our_files_and_slurms(start_cluster):
    cluster = start_cluster(gpus=2)
    here, config = cluster.layout.directory, cluster.layout.config_path
    gres = "NodeName=n1 Name=gpu File=/dev/nvidia[1,5]\nAutoDetect=nvml\nName=gpu File=/dev/nvidia-caps/nvidia-cap3\n"
    with (
        with_mode(here / "hooks/epilog", 0o644),
        with_mode(here / "spool", 0o777),
        with_mode(here / "spool/jobs", 0o777),
        edited(here / "gres.conf", ("^", gres)),
        edited(here / "cli_filter.lua", ("^", "-- ")),
        edited(here / "installed.json", ('"version": "[^"]*"', '"version": "0.0.1"')),
        edited(here / "hooks/outside_job", ("$", "# more")),
        edited(config, ("^", "fence = false\n"), ("/node/%n", "/elsewhere"), ("$", '\n"typo" = [0]')),
        with_mode(config, 0o666),
    ):
        assert_named(
            cluster,
            *("failed configuration: any user can edit", "failed configuration: state_dir or node_dir has changed"),
            "warning gate: a test job was rejected before it reached",
            *(
                "warning gate: .*cli_filter.lua does not load slurm-miso",
                "failed hooks: .*epilog is missing, or cannot",
            ),
            *("failed gres-counts: n1 has AutoDetect=nvml", "failed gres-counts: Slurm has no node named typo"),
            "failed gres-counts: .*gres.conf:3 names the device files of slices",
            "failed gres-gpu: GPU 0 of n1, /dev/nvidia1, is also gres/gpu in .*gres.conf:1",
            *("failed spool: .*spool has mode 777", "failed spool: .*jobs has mode 777"),
            *("failed nodes: typo has not reported", "warning fencing: fence is off"),
            *("failed versions: the hooks are from release 0.0.1", "warning versions: .*outside_job has been edited"),
        )
    with edited(config, (r'"n\[.*', "")):
        assert_named(cluster, "warning configuration: no GPU is listed")
    with edited(config, ('/spool"', '/absent"')):
        assert "failed spool: there is no directory" in " ".join(findings(cluster))
    for result, message in (("0", "two holders got the same lock"), ("errno = ENOSYS, -1", "gives no file locks")):
        source = f"#include <errno.h>\nint flock(int file, int how) {{ return {result}; }}"  # as on a mount without
        cluster.run("gcc", "-shared", "-fPIC", "-xc", "-o", "flock.so", "-", input=source)
        preloaded = cluster.environment | {"LD_PRELOAD": str(cluster.directory / "flock.so")}
        said = cluster.run("slurm-miso", "doctor", env=preloaded, check=False).stdout
        assert re.search(f"failed +spool .*{message}.*\n +Fix: ", said)
    cluster.emulator.set_mig_mode("n1", 1, current=False, pending=False)
    (here / "gpus/n1/root/proc/driver/nvidia-caps/mig-minors").unlink()
    cluster.emulator.turn_persistence_off("n1", 0)
    assert_named(
        cluster,
        *("failed mig-mode: n1: GPU 1 has MIG off", "warning persistence: GPU 0 has persistence mode off"),
        "failed fencing: there is no .*mig-minors",
    )


def test_the_gate_the_daemon_and_the_controller(start_cluster):
    cluster = start_cluster(daemon=False)
    here, spool = cluster.layout.directory, Spool(cluster.layout.directory / "spool")
    cluster.run("scontrol", "delete", "ReservationName=slurm-miso")
    assert_named(cluster, "failed gate: the reservation", "failed daemon: .*never")
    cluster.run("slurm-miso", "daemon", "--once")
    assert_named(cluster)
    spool.write_daemon_status(replace(spool.read_daemon_status(), written_s=time.time() - 100))
    cluster.on_driver("gpu.create_instance(gpu.model.profile('1g.5gb'), 0)")
    cluster.run("slurm-miso", "node", "sync")
    with edited(here / "job_submit.lua", ("$", "\nfunction slurm_job_submit() return slurm.SUCCESS end")):
        cluster.run("slurm-miso", "sandbox", "restart")
        assert_named(
            cluster,
            "failed gate: slurm-miso's plugin did not run",
            "warning nodes: the 1g.5gb at slot 0 of n1 GPU 0 was not created by slurm-miso",
            r"failed daemon: .* 1\d\d s ago",
        )
    with edited(cluster.layout.slurm_conf, ("^", "NoSuchKey=1\n")):
        assert re.match("failed controller: .*NoSuchKey", findings(cluster)[0])


@pytest.mark.parametrize(("release", "levels"), [("21.08.8", ["failed"]), ("23.02.1", ["warning"]), ("24.11.5", [])])
def test_slurms_release(release, levels):
    assert [finding.level for finding in machine.slurm_release(release)] == levels


def test_hardware_trials_and_mig_mode(start_cluster):
    cluster = start_cluster(gpus=3, models=("A100-40GB", "A100-40GB", "A30"))
    emulator, report = cluster.emulator, cluster.directory / "slurm-miso-hardware.json"

    def miso(*arguments):
        done = cluster.run("slurm-miso", *arguments, check=False)
        return done.returncode, done.stdout + done.stderr

    cluster.on_driver("gpu.create_instance(gpu.model.profile('1g.5gb'), 0)")
    assert miso("doctor", "--hardware")[0] == 0
    gpus = json.loads(report.read_text())["gpus"]
    assert [(gpu["not_tried"], len(gpu["trials"])) for gpu in gpus] == [
        ("the GPU has slices on it", 0),
        ("", 14),
        ("", 7),
    ]
    assert {trial["memory_mib"] for trial in gpus[1]["trials"]} == {4864, 9856, 19968, 40192}
    assert cluster.on_driver("print([len(MigGpu(index).instances()) for index in range(3)])") == "[1, 0, 0]"
    assert miso("doctor", "--hardware", "--gpu=0")[0] == 1
    assert "only touches listed GPUs" in miso("doctor", "--hardware", "--gpu=3")[1]

    emulator.fail("n1", "nvmlGpuInstanceCreateComputeInstance", NVML_NO_PERMISSION, times=1)
    emulator.hold("n1", 1, 2)
    status, said = miso("doctor", "--hardware", "--gpu=1")
    assert status == 1 and re.search(
        "(?s)failed .*Permission.*ok .*slot 1.*failed .*DCGM.*not tried: the remaining", said
    )
    cluster.run("slurm-miso", "node", "sync")
    assert any(re.match("warning nodes: .* GPU 1 is stuck", finding) for finding in findings(cluster))
    emulator.heal("n1")
    assert "GPU 1: no slices" in cluster.run("slurm-miso", "node", "sync").stdout

    for index in (1, 2):
        emulator.set_mig_mode("n1", index, current=False, pending=False)
    assert cluster.run("slurm-miso", "node", "sync").stdout.count("has MIG off") == 2
    (emulator.directory / "n1/held/1.pid").write_text("4242")
    assert "GPU 1 is in use by process 4242" in miso("node", "enable-mig", "--gpu=1")[1]
    emulator.heal("n1")
    emulator.hold("n1", 1, 0)
    status, said = miso("node", "enable-mig")
    assert status == 1 and re.search("GPU 1 needs a reset.*nvidia_drm", said) and "GPU 2 now has MIG on" in said
    emulator.heal("n1")
    assert miso("node", "enable-mig")[0] == 0
    assert not any(gpu["problem"] for gpu in cluster.status()["gpus"])
