"""Shows one unchanged `--gres=gpu:1` sweep on a site without routing and on one with it, side by side.

`make demo-routing` runs it. It needs Slurm 23.02 or later.
"""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from slurm_miso import catalogue
from slurm_miso.sandbox import control
from slurm_miso.sandbox.layout import Shape

TASK = Path(__file__).with_name("small_task.py").absolute()
TASKS, TASK_S = 27, 5
SHOW_EVERY_S, LIMIT_S = 5, 900
MODEL = catalogue.gpu_model("H100-80GB").name


class Site:
    def __init__(self, layout, directory):
        self._environment, self._directory = layout.environment(), directory
        self._began_s, self.took_s = 0.0, None

    def run(self, *command):
        options = {"env": self._environment, "cwd": self._directory, "text": True}
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout

    def submit(self, tasks, seconds, mib=2000):
        self._began_s = time.monotonic()
        program = f"{sys.executable} -IS {TASK} {seconds} {mib}"
        self.run("sbatch", "--job-name=sweep", "--gres=gpu:1", "--time=10", f"--array=1-{tasks}", "--wrap", program)

    def age_s(self):
        return time.monotonic() - self._began_s

    def look(self):
        """The number of tasks in each state."""
        states = Counter(self.run("squeue", "-hr", "--states=all", "--name=sweep", "--format=%T").split())
        if self.took_s is None and not states.keys() & {"PENDING", "RUNNING", "COMPLETING"}:
            self.took_s = self.age_s()
            if states.keys() != {"COMPLETED"}:
                sys.exit(f"not every task has completed: {dict(states)}")
        return states

    def sizes(self):
        counts = Counter(path.read_text().strip() for path in self._directory.glob("slurm-*.out"))
        return ", ".join(f"{count} on {size}" for size, count in counts.most_common())


def start_site(stack, *, route, gpus=1, **settings):
    shape = Shape(pool=True, plain=not route, route=route, gpus=gpus, models=(MODEL,), settings=settings)
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    return Site(stack.enter_context(control.running(shape)), directory)


def progress(states):
    return f"{states['COMPLETED']:3} done, {states['RUNNING']} running"


def main():
    with ExitStack() as stack:
        plain, routing = start_site(stack, route=False), start_site(stack, route=True)
        print(f"Two real Slurms, each with one emulated {MODEL}. On both:")
        print(f"$ sbatch --gres=gpu:1 --array=1-{TASKS} --wrap 'python small_task.py {TASK_S}'\n")
        print(f"{'':7}{'Plain Slurm':24}With routing")
        for site in plain, routing:
            site.submit(TASKS, TASK_S)
        for second in range(LIMIT_S):
            states = plain.look(), routing.look()
            has_ended = plain.took_s and routing.took_s
            if has_ended or second % SHOW_EVERY_S == 0:
                print(f"{plain.age_s():4.0f} s {progress(states[0]):24}{progress(states[1])}", flush=True)
            if has_ended:
                break
            time.sleep(1)
        else:
            sys.exit(f"the demo waited {LIMIT_S} s in vain")
        print(f"\nPlain Slurm took {plain.took_s:.0f} s: {plain.sizes()}.")
        print(f"With routing it took {routing.took_s:.0f} s: {routing.sizes()}.")
        print(f"\n$ slurm-miso explain 1_1\n{routing.run('slurm-miso', 'explain', '1_1')}")


if __name__ == "__main__":
    main()
