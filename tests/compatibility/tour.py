"""Resizes one job in a sandbox, and prints what users and monitoring can see of it. Uses only the command line."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

from slurm_miso.config import load_config
from tests.compatibility.interface import PACKAGE, fields_of

JOB = """
import json, os, pathlib, time
from slurm_miso import job
pathlib.Path("environment.json").write_text(json.dumps(list(os.environ)))
job.report_memory(1000)
for _ in job.steps(range(10**6), save=print, done=int(os.environ["SLURM_MISO_RUN"]) * 10**5):
    time.sleep(0.02)
    if os.path.exists("stop"):
        break
"""


def take_tour(directory):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*probe.getsockname())
    settings = [f'metrics_address="{address}"', f'after_create=["/bin/sh", "-c", "env > {directory}/site.env"]']
    sandbox = [sys.executable, "-m", "slurm_miso", "sandbox", "run", *(f"--set={it}" for it in settings)]
    search_path = os.pathsep.join([str(PACKAGE.parent), str(Path(__file__).parents[2])])
    command = [*sandbox, sys.executable, __file__]
    subprocess.run(command, cwd=directory, env=os.environ | {"PYTHONPATH": search_path}, check=True)
    return json.loads((directory / "seen.json").read_text())


def run(*words):
    return subprocess.run(words, stdout=subprocess.PIPE, text=True).stdout.strip()


def report(*words):
    return json.loads(run("slurm-miso", *words, "--json"))


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, report("status")
        time.sleep(0.2)


def main():
    config_path = Path(os.environ["SLURM_MISO_CONF"])
    config = load_config(config_path)
    Path("job.py").write_text(JOB)
    job = run("sbatch", "--parsable", "--gres=mig:5gb", "--time=60", "--wrap=slurm-miso run -- python job.py")

    def is_working_on(profile):
        return any(it["profile"] == profile and it["batches"] and it["state"] for it in report("status")["jobs"])

    wait_for(lambda: is_working_on("7g.40gb"))
    run("slurm-miso", "resize", job, "3g")
    wait_for(lambda: is_working_on("3g.20gb") and report("status")["jobs"][0]["batches"] > 10**5 + 100)
    metrics = build_opener(ProxyHandler({})).open(f"http://{config.metrics_address}/metrics").read().decode()
    samples = [sample for family in text_string_to_metric_families(metrics) for sample in family.samples]
    site_variables = [line.partition("=")[0] for line in Path("site.env").read_text().splitlines()]
    job_variables = json.loads(Path("environment.json").read_text())
    sync = [sys.executable, "-m", "slurm_miso.node", "sync"]
    subprocess.run(sync, env=os.environ | {"SLURMD_NODENAME": "n1"}, check=True)
    seen = {
        "metrics": sorted({f"{it.name}{{{','.join(sorted(it.labels))}}}" for it in samples}),
        "variables of a job": sorted(it for it in job_variables if "MISO" in it or it.endswith("VISIBLE_DEVICES")),
        "variables of after_create": sorted(it for it in site_variables if "MISO" in it),
        "status": fields_of(report("status")),
        "explain": fields_of(report("explain", job)),
        "doctor": fields_of(report("doctor", "--node=n1")),
    }
    stored = {
        "installed.json": config_path.with_name("installed.json"),
        "slices.json": config.node_dir_of("n1") / "slices.json",
        "config.json": config.node_dir_of("n1") / "config.json",
        "stints.json": Path(config.spool, "jobs", f"{os.getuid()}.{job}", "stints.json"),
    }
    files = {name: json.loads(path.read_text()) for name, path in stored.items()}
    ticket = run("squeue", "-h", "-j", job, "-O", "admin_comment:")
    Path("stop").touch()
    wait_for(lambda: report("history"))
    seen["history"] = [re.sub("[0-9a-f]{12}", "FINGERPRINT", it) for it in fields_of(report("history"))]
    Path("seen.json").write_text(json.dumps({"seen": seen, "files": files, "ticket": ticket}))


if __name__ == "__main__":
    main()
