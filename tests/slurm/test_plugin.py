"""The SPANK plugin on real Slurm: jobs without a slice are left alone, and MIG jobs get theirs, in containers too."""

import hashlib
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from slurm_miso.install.files import GATE_LUA
from slurm_miso.slurm.backend import release_of
from tests.helpers import text_of, wait_for

pytestmark = pytest.mark.slurm
PROFILE = "echo ran on $SLURM_MISO_PROFILE"
MARKER = "[slurm-miso]"


def since_release(*release):
    slurmd = shutil.which("slurmd") or shutil.which("slurmd", path="/usr/sbin")
    found = slurmd and subprocess.check_output([slurmd, "-V"], text=True)
    return pytest.mark.skipif(not found or release_of(found) < release, reason=f"needs Slurm {release} or later")


def can_make_mount_namespace():
    return subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode == 0


def output_of(cluster, job):
    assert cluster.ended(job) == "COMPLETED"
    return cluster.log(job)


def srun(cluster, script, *options):
    return cluster.run("srun", "--quiet", *options, "sh", "-c", script, timeout=90).stdout


def doctor(cluster):
    return cluster.run("slurm-miso", "doctor", check=False).stdout


def restart(cluster):
    cluster.run("slurm-miso", "sandbox", "restart")


def append(path, *lines):
    with path.open("a") as file:
        file.writelines(f"{line}\n" for line in lines)


def load_container_plugin(cluster):
    here = cluster.layout.directory
    cluster.run("gcc", "-shared", "-fPIC", "-o", here / "like_pyxis.so", Path(__file__).with_name("container.c"))
    append(here / "plugstack.conf", f"required {here}/like_pyxis.so {here}/hooks {here}/node {here}/spool")


def job_queries(cluster):
    counted = re.findall(r"REQUEST_JOB_(?:USER_)?INFO\w*\s+\(\s*\d+\) count:(\d+)", cluster.run("sdiag").stdout)
    return sum(map(int, counted))


def test_a_plain_job_costs_no_call_to_the_controller(start_cluster):
    cluster = start_cluster(daemon=False)
    assert not re.search(r"(?m)^(\w*Prolog|Epilog|HealthCheck)", cluster.layout.slurm_conf.read_text())
    before = job_queries(cluster)
    cluster.submit("srun true && touch ran", gres=None)
    srun(cluster, "true")
    wait_for(lambda: (cluster.directory / "ran").exists() and "idle" in cluster.run("sinfo", "-ho", "%T").stdout)
    assert job_queries(cluster) == before
    assert srun(cluster, PROFILE, f"--comment={MARKER}") == "ran on\n"  # a forged marker gains nothing but a query
    assert job_queries(cluster) == before + 1


def test_a_node_without_our_files_runs_plain_jobs_in_silence(cluster):
    parent = cluster.submit("sbatch --hold --parsable --wrap 'slurm-miso run -- env' > child")
    assert cluster.ended(parent) == "COMPLETED"
    cluster.assert_clean()
    for path in (cluster.layout.directory / "hooks").iterdir():
        if path.name not in ("job_submit.lua", *GATE_LUA, "settings.lua"):  # the controller's
            path.unlink()
    for _ in ("under the running slurmd", "after a restart"):
        assert output_of(cluster, cluster.submit("srun echo step", gres=None)) == "step\n"
        restart(cluster)
    child = text_of(cluster.directory / "child").strip()
    cluster.run("scontrol", "release", child)
    variables = output_of(cluster, child)
    assert {f"SLURM_JOB_ID={child}", f"SLURM_MISO_RUN_ID={child}"} <= set(variables.splitlines())
    assert not re.search(r"SLURM_MISO_(JOB|SPOOL|PROFILE|BELOW_REQUEST)=|NVIDIA_VISIBLE_DEVICES=MIG", variables)
    assert "drain" not in cluster.run("sinfo", "-ho", "%T").stdout


@pytest.mark.skipif(not can_make_mount_namespace(), reason="needs the right to make a mount namespace")
def test_jobs_run_in_a_container_that_has_none_of_our_files(cluster):
    load_container_plugin(cluster)
    script = f"ls {cluster.layout.directory}/hooks; echo $SLURM_MISO_PROFILE $CONTAINER_DEVICES"
    inside = "--export=ALL,TEST_CONTAINER=1"
    assert srun(cluster, script, inside) == "\n"
    assert re.fullmatch(r"2g.10gb MIG-\S+\n", srun(cluster, script, inside, "--gres=mig:2"))
    for batch in (cluster.submit(script, inside), cluster.submit(f"srun {inside} sh -c '{script}'")):
        assert re.fullmatch(r"3g.20gb MIG-\S+\n", output_of(cluster, batch))

    plugstack = cluster.layout.directory / "plugstack.conf"
    plugstack.write_text("".join(reversed(plugstack.read_text().splitlines(keepends=True))))
    assert "loads pyxis before slurm-miso's plugin" in doctor(cluster)
    assert srun(cluster, script, inside) == "\n"


def test_p3_no_job_is_admitted_while_the_plugin_is_for_another_slurm(cluster):
    hooks = cluster.layout.directory / "hooks"
    other = "#undef SLURM_VERSION_NUMBER\n#define SLURM_VERSION_NUMBER 0x140b00\nSPANK_PLUGIN("
    source = (hooks / "spank.c").read_text().replace("SPANK_PLUGIN(", other)
    cluster.run("gcc", "-shared", "-fPIC", "-xc", "-o", hooks / "other.so", "-", input=source)
    (hooks / "other.so").replace(hooks / "spank_slurm_miso.so")
    restart(cluster)
    assert re.search("failed +hooks +n1: slurmd has not loaded", doctor(cluster))
    job = cluster.submit(PROFILE)
    assert "plain" in output_of(cluster, cluster.submit("echo plain", gres=None))
    wait_for(lambda: "slurmd has not loaded" in cluster.daemon_log() and f"job {job}: waits" in cluster.daemon_log())
    assert f"job {job}: admit" not in cluster.daemon_log()
    cluster.run(hooks / "build_plugin")  # as systemd does before it starts slurmd
    restart(cluster)
    assert output_of(cluster, job) == "ran on 3g.20gb\n"


def test_a_batch_job_keeps_its_comment_and_an_interactive_one_its_marker(cluster):
    forged = "--export=ALL,SLURMD_NODENAME=elsewhere"
    batch = cluster.submit(PROFILE, "--comment=account 7", forged, gres="mig:7")
    assert (output_of(cluster, batch), cluster.field(batch, "Comment")) == ("ran on 7g.40gb\n", "account 7")
    command = "srun", "--hold", "--gres=mig:1", "--comment=first", "sh", "-c", PROFILE
    with cluster.spawn(*command, stdout=subprocess.PIPE) as waiting:
        job = wait_for(lambda: cluster.run("squeue", "-ht", "pending", "-o", "%i").stdout.strip())
        cluster.run("scontrol", "update", f"JobId={job}", "Comment=second")
        comment = cluster.field(job, "Comment")
        cluster.run("scontrol", "release", job)
        assert (comment, waiting.stdout.read()) == (f"second {MARKER}", "ran on 1g.5gb\n")
    cluster.assert_clean()


@since_release(24, 5)
def test_jobs_get_and_lose_their_slices_when_prologs_run_inside_the_job(start_cluster):
    cluster = start_cluster(slurm_lines=["PrologFlags=RunInJob"])
    assert srun(cluster, PROFILE, "--gres=mig:7") == "ran on 7g.40gb\n"
    assert output_of(cluster, cluster.submit(PROFILE)) == "ran on 3g.20gb\n"
    assert srun(cluster, PROFILE) == "ran on\n"
    wait_for(lambda: "idle" in cluster.run("sinfo", "-ho", "%T").stdout)
    assert cluster.on_driver("print(gpu.instances())") == "[]"


@since_release(25, 5)
def test_a_choice_of_licences_becomes_the_first_of_them(start_cluster):
    cluster = start_cluster(slurm_lines=["Licenses=mig_slice:1,red:1,blue:1"])
    done = cluster.run("sbatch", "--parsable", "--gres=mig", "--licenses=red|blue", f"--wrap={PROFILE}")
    assert "so it will use red." in done.stderr
    assert output_of(cluster, done.stdout.strip()) == "ran on 3g.20gb\n"


def test_an_upgrade_puts_the_new_lua_in_force(cluster):
    lua, manifest = (cluster.layout.directory / name for name in ("hooks/slurm_miso.lua", "installed.json"))
    lua.write_text(lua.read_text().replace(MARKER, "[older]"))
    manifest.write_text(re.sub(r'(slurm_miso.lua": ")\w+', rf"\g<1>{sha256(lua)}", manifest.read_text()))
    restart(cluster)
    queued_before = cluster.submit(PROFILE, "--hold")
    cluster.run("slurm-miso", "install")
    comments = [cluster.field(job, "Comment") for job in (queued_before, cluster.submit("true", "--hold"))]
    cluster.run("scontrol", "release", queued_before)
    assert (comments, output_of(cluster, queued_before)) == (["[older]", MARKER], "ran on 3g.20gb\n")


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()
