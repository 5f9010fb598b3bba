"""Makes a program's steps take time but no CPU, and lets a test kill it at a given step."""

import os
import signal
import time

STEPS = 200


def step(number):
    time.sleep(float(os.environ.get("STEP_S", 0)))
    if str(number) == os.environ.get("DIE_AT"):
        os.killpg(0, signal.SIGKILL)
