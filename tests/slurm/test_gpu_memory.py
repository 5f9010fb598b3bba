"""What proves that a command needs less than the default memory, on real Slurm."""

import json
import os

import pytest

from slurm_miso.model.ticket import read_ticket
from tests.helpers import stepper, wait_for

pytestmark = pytest.mark.slurm
RUN = "slurm-miso run -- python train.py"
PROGRAMS = {
    RUN: 1,
    f"#SBATCH -t 5\n# train; then stop\nset -e\nmodule load cuda\nsource env/bin/activate\nsrun {RUN} \\\n  --lr 1": 1,
    f'eval "$(conda shell.bash hook)"\nconda activate a\nD=$(date)\nA=1 {RUN} 2>&1 | tee -a log\necho "done"': 1,
    f"slurm-miso once -- cp -r a b\n{RUN} && cp a b": 1,
    f"{RUN}\n{RUN}": 2,
    f"for seed in 1 2 3; do {RUN} $seed; done": 2,
    f"{RUN}\npython evaluate.py": 0,
    f"{RUN} && ./evaluate": 0,
    f"{RUN}\necho $(python evaluate.py)": 0,
    f"{RUN}\nconda run python evaluate.py": 0,
    f"{RUN}\nsource evaluate.sh": 0,
    f"slurm-miso once -- python embed.py\n{RUN}": 0,
    "slurm-miso run -- bash both.sh": 0,
    "python train.py": 0,
}


def ticket_of(cluster, script, **variables):
    job = cluster.submit(script, "--hold", env=cluster.environment | variables)
    return read_ticket(cluster.field(job, "admin_comment"))


def test_the_ticket_counts_the_programs_and_tells_commands_apart_by_their_variables(start_cluster):
    cluster = start_cluster(daemon=False)
    assert {script: ticket_of(cluster, script).programs for script in PROGRAMS} == PROGRAMS
    tickets = [ticket_of(cluster, f"{RUN} --batch ${{BATCH}}", BATCH=size) for size in ("8", "512", "8")]
    assert tickets[0].exact_digest == tickets[2].exact_digest != tickets[1].exact_digest


def test_a_command_gets_less_once_it_has_run_to_its_end_in_less(cluster):
    user = None if os.geteuid() else 65534
    stages = (stepper(name, "--steps", 30, "--peak-mib", peak) for name, peak in (("a", 7000), ("b", 1000)))
    script = "echo on $SLURM_MISO_PROFILE $SLURM_MISO_BELOW_REQUEST\n"
    script += "\n".join(f"slurm-miso run --stage s{number} -- {it}" for number, it in enumerate(stages))

    def first_line():
        job = cluster.submit(script, "--hold", user=user)
        cluster.run("slurm-miso", "resize", job, "1g")
        cluster.run("scontrol", "release", job)
        assert cluster.ended(job) == "COMPLETED"
        return cluster.log(job).splitlines()[0]

    def proved():
        entries = json.loads(cluster.run("slurm-miso", "history", "--json", user=user).stdout)
        return [use for entry in entries for use in entry["footprints"].values() if use["proved_mib"]]

    assert first_line() == "on 3g.20gb 0"
    wait_for(proved)
    assert first_line() == "on 2g.10gb 1"
