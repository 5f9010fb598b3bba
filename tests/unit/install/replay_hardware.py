"""python -m tests.unit.install.replay_hardware REPORT: says where the emulated driver differs from a site's real one.

REPORT is the file that `slurm-miso doctor --hardware` wrote. The same test is run on an emulated GPU of that model.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from slurm_miso import catalogue
from slurm_miso.sandbox.emulator import Emulator
from tests.helpers import miso


class EmulatedNode:
    def __init__(self, directory, model="A100-40GB", fence=True, others=()):
        self.directory, self.emulator = directory, Emulator(directory / "gpus")
        directory.chmod(0o755)
        self.emulator.create({"n1": [model, *others]})
        settings = {"spool": "spool", "node_dir": "node", "driver_root": self.emulator.driver_root}
        lines = [f'{key} = "{directory / path}"' for key, path in settings.items()]
        (directory / "toml").write_text("\n".join([*lines, f"fence = {json.dumps(fence)}", "[gpus]", "n1 = [0]"]))
        self.environment = os.environ | self.emulator.environment_with_cuda()

    def accept(self, *options):
        """Returns the finished command and its report."""
        arguments = "--hardware", "--node=n1", "--config=toml", "--report=report.json", *options
        done = miso("doctor", *arguments, env=self.environment, cwd=self.directory)
        assert "wrote report.json" in done.stderr, done.stderr
        return done, json.loads((self.directory / "report.json").read_text())


def facts_of(gpu):
    """What the emulator should reproduce. Times, and the site's choice of persistence mode, are left out."""
    facts = {f"{key} of {it['name']}": value for it in gpu["model"]["profiles"] for key, value in it.items()}
    for it in gpu["trials"]:
        facts[f"{it['profile']} at slot {it['start']}"] = it["problem"] or f"{it['memory_mib']} MiB"
    for it in gpu.get("observations", ()):
        if it["holds"] is not None and it["assumption"] != "persistence mode is on":
            facts[it["assumption"]] = it["holds"]
    return facts


def closest_model(real):
    def distance(name):
        profiles = catalogue.gpu_model(name).profiles
        names = {it.name for it in profiles} ^ {it["name"] for it in real["profiles"]}
        return len(names), abs(profiles[-1].sms - real["profiles"][-1]["sms"])

    return min(catalogue.listings(), key=distance)


def differences(report):
    for gpu in filter(lambda it: it["model"], report["gpus"]):
        model = closest_model(gpu["model"])
        with tempfile.TemporaryDirectory() as directory:
            node = EmulatedNode(Path(directory), model, report["fenced"])
            is_on = gpu.get("began_in_mig_mode", True)
            node.emulator.set_mig_mode("n1", 0, current=is_on, pending=is_on)
            emulated = facts_of(node.accept("--gpu=0")[1]["gpus"][0])
        for name, real in facts_of(gpu).items():
            if emulated.get(name) != real:
                yield f"{name}: {real} on the {gpu['model']['name']}, {emulated.get(name)} on the emulated {model}"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    found = list(differences(json.loads(Path(sys.argv[1]).read_bytes())))
    print("\n".join(found) or "The emulated driver gives the same results.")
    sys.exit(bool(found))
