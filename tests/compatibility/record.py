"""Writes released/*.json from a checkout of the released commit, 4ae5ca3. Those files are never edited by hand.

With that checkout installed in a virtual environment, and from the root of this one:

    PYTHONPATH=CHECKOUT:. CHECKOUT/.venv/bin/python -P tests/compatibility/record.py
"""

import json
import tempfile
from pathlib import Path

from tests.compatibility import interface
from tests.compatibility.tour import take_tour

with tempfile.TemporaryDirectory() as directory:
    tour = take_tour(Path(directory))
    records = {
        "signatures": {module: interface.signatures(module) for module in interface.PUBLIC_MODULES},
        "commands": interface.commands(),
        "configuration": interface.configuration(),
        "variables": interface.variables(),
        "offline": interface.offline_outputs(Path(directory)),
        "cluster": tour["seen"],
        "stored": tour["files"] | {"ticket": tour["ticket"]},
    }
for name, record in records.items():
    (Path(__file__).parent / f"released/{name}.json").write_text(json.dumps(record, indent=1) + "\n")
