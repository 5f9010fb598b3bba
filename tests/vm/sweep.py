"""alice's array of unchanged `gpu:1` tasks, which the stories release a few at a time."""

from tests.vm.machine import wait_for


class Sweep:
    def __init__(self, site, tasks, needs_a_whole_gpu=0):
        site.head.write("needs-a-whole-gpu", str(needs_a_whole_gpu).encode(), user="alice")
        self._site = site
        self.job = site.submit("sweep-task", f"--gres=gpu:1 --time=10 --array=1-{tasks} --hold -J sweep")

    def release(self, tasks):
        self._site.head.run(f"scontrol release {self.job}_[{tasks[0]}-{tasks[-1]}]")

    def run(self, tasks):
        """Returns what each task's runs had."""
        head = self._site.head
        self.release(tasks)
        listing = f"squeue -hr -t all -j {','.join(f'{self.job}_{task}' for task in tasks)} -o %T"
        wait_for(lambda: not {"PENDING", "RUNNING", "COMPLETING"} & set(head.run(listing).split()), every_s=3)
        assert set(head.run(listing).split()) == {"COMPLETED"}
        return {task: self._site.cpu1.run(f"cat /srv/home/alice/runs.{task}").split() for task in tasks}
