"""What the wrapper costs the lines before a loop: `python -m tests.benchmarks.first_lines`. It needs PyTorch."""

import statistics
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.stage import Stage

FILES = 20_000
LINES = {
    "import torch": "import torch",
    f"list and test {FILES:,} files": "[os.path.isfile(f'data/{name}') for name in os.listdir('data')]",
    f"read {FILES:,} small files": "[open(f'data/{name}').read() for name in os.listdir('data')]",
    "read the clock 100,000 times": "[time.time() for _ in range(100_000)]",
}
TIMED = "import os, time; began = time.perf_counter(); {}; print(time.perf_counter() - began)"


def main():
    with tempfile.TemporaryDirectory() as name, closing(Stage(Path(name))) as stage:
        (stage.directory / "data").mkdir()
        for number in range(FILES):
            (stage.directory / f"data/{number}.txt").write_text(str(number))
        for label, line in LINES.items():
            command = sys.executable, "-c", TIMED.format(line)
            alone = [float(subprocess.check_output(command, cwd=stage.directory)) for _ in range(3)]
            wrapped = [float(stage.run(*command).stdout) for _ in range(3)]
            print(f"{label}: {statistics.median(alone):.2f} s alone, {statistics.median(wrapped):.2f} s wrapped")


if __name__ == "__main__":
    main()
