"""A list of work, with a file and a row for each item, and a total in memory. It needs only the standard library."""

import random
from pathlib import Path

import pace

from slurm_miso import job

random.seed(1)
scores, total = {}, 0.0
for number, name in enumerate(job.items([f"item-{n}" for n in range(pace.STEPS)])):
    pace.step(number)
    scores[name] = score = random.random()
    total += score
    Path("answers", name).mkdir(parents=True)
    Path("answers", name, "score.txt").write_text(str(score))
    with Path("done.csv").open("a") as table:
        print(number, name, sep=",", file=table)
    print("RESULT of", name)
print("RESULT", len(scores), total)
