import os
import re
import subprocess
from contextlib import suppress

import psutil

from slurm_miso.model.messages import Instruction, Phase, Verb
from slurm_miso.spool.layout import Spool
from tests.helpers import MISO, text_of, wait_for


class Stage:
    """The real wrapper and spool, with the test in the daemon's role."""

    def __init__(self, directory):
        self.directory, self.spool, self.move, self.process = directory, Spool(directory / "spool"), 0, None
        self.spool.root.mkdir()
        self.spool.create()
        self.spool.create_job_dir(os.getuid(), "7")
        names = {"JOB": "7", "RUN": "0", "SINCE": "1", "RUN_ID": "7-1", "SPOOL": str(self.spool.root), "POLL_S": "0.02"}
        self.environment = os.environ | {f"SLURM_MISO_{name}": value for name, value in names.items()}

    def run(self, *arguments, **options):
        command = [*MISO, "run", *map(str, arguments)]
        return subprocess.run(command, env=self.environment, cwd=self.directory, **{"capture_output": True, **options})

    def start(self, *arguments, within=()):
        with (self.directory / "log").open("ab") as log:
            command = [*within, *MISO, "run", *map(str, arguments)]
            self.process = subprocess.Popen(command, env=self.environment, cwd=self.directory, stdout=log, stderr=log)
        return self.process

    @property
    def log(self):
        return text_of(self.directory / "log")

    @property
    def printed(self):
        """The program's own output. A line of the wrapper's may have landed inside one of its lines."""
        return re.sub("slurm-miso: .*\n", "", self.log)

    def report(self, holds=lambda _: True):
        return wait_for(lambda: (report := self.spool.read_report(os.getuid(), "7")) and holds(report) and report)

    def instruct(self, verb):
        self.move += verb is Verb.SAVE
        since = int(self.environment["SLURM_MISO_SINCE"])
        self.spool.write_instruction(
            os.getuid(), "7", Instruction(0, self.move, verb, "a test", wait_s=600, since=since)
        )

    def restart_in_place(self):
        self.report(lambda report: report.can_save and report.phase is Phase.RUNNING)
        self.instruct(Verb.SAVE)
        saved = self.report(lambda report: report.phase is Phase.SAVED)
        self.instruct(Verb.STAY)
        self.report(lambda report: report.phase is not Phase.SAVED)
        return saved

    def requeue(self):
        """Saves and ends the wrapper, as a requeue does. The next `start` is the job's next run."""
        self.report(lambda report: report.can_save and report.batches > 5)
        self.instruct(Verb.SAVE)
        saved = self.report(lambda report: report.phase is Phase.SAVED)
        self.instruct(Verb.GO)
        self.report(lambda report: report.phase is Phase.PARKED)
        self.process.terminate()
        self.process.wait()
        self.environment["SLURM_MISO_RUN"] = str(saved.run + 1)
        return saved

    def resume_until_it_ends(self):
        """Answers each save that the program makes by itself."""

        def has_ended():
            self.resume_if_saved()
            return self.process.poll() is not None

        wait_for(has_ended, 200)

    def resume_if_saved(self):
        report = self.report()
        if report.phase is Phase.SAVED and report.answered >= self.move:
            self.move += 1
            self.instruct(Verb.STAY)

    def close(self):
        print(self.log[-3000:])
        if self.process and self.process.poll() is None:
            for process in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
                with suppress(psutil.Error):
                    process.kill()
            self.process.wait()
