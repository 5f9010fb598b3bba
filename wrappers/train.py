#!/usr/bin/env python
"""A small numpy network that learns a curve. Its weights depend only on its steps, however often it is resized."""

import argparse
import hashlib
import os
import time
from pathlib import Path

import numpy as np

from slurm_miso import job

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--step-s", type=float, default=0.05, help="how long a step takes on a whole GPU")
parser.add_argument("--out", type=Path, help="where to write the final weights")
options = parser.parse_args()

# An emulated GPU computes nothing, so the loop is paced as though a smaller slice were slower.
step_s = options.step_s / float(os.environ.get("SLURM_MISO_SM_SHARE", "1")) ** 0.6
job.report_memory(2000)  # with PyTorch, the allocator's peak is read without this

checkpoint = job.checkpoint_dir() / "weights.npz"
if checkpoint.exists():
    with np.load(checkpoint) as saved:
        start, inner, outer = int(saved["done"]), saved["inner"], saved["outer"]
else:
    random = np.random.default_rng(0)
    start, inner, outer = 0, random.normal(size=(2, 32)), random.normal(size=32) / 32


def save(done):
    with job.atomic_path(checkpoint) as draft:
        np.savez(draft, done=done, inner=inner, outer=outer)


print(f"training from step {start} on {os.environ.get('SLURM_MISO_PROFILE', 'no slice')}", flush=True)
for step in job.steps(range(start, options.steps), save=save):
    x = np.random.default_rng(step).uniform(-3, 3, 64)
    inputs = np.stack([x, np.ones_like(x)], axis=1)
    hidden = np.tanh(inputs @ inner)
    error = (hidden @ outer - np.sin(x)) / len(x)
    inner -= 0.02 * inputs.T @ (np.outer(error, outer) * (1 - hidden**2))
    outer -= 0.02 * hidden.T @ error
    time.sleep(step_s)

weights = np.concatenate([inner.ravel(), outer])
if options.out:
    np.save(options.out, weights)
checkpoint.unlink(missing_ok=True)
print(f"finished {options.steps} steps; weights {hashlib.sha256(weights.tobytes()).hexdigest()[:16]}")
