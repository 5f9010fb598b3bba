"""Made-up accounting records."""

import random
from datetime import datetime, timedelta

HEADER = "JobID|Submit|Start|End|State|Partition|AllocTRES|TRESUsageInMax|JobName\n"


def job_rows(number, submit_s, duration_s, tres="gres/gpu=1", usage="", name="train", partition="gpu"):
    start, end = (
        (datetime(2025, 3, 1) + timedelta(seconds=it)).isoformat() for it in (submit_s, submit_s + duration_s)
    )
    times = f"{start}|{start}|{end}|COMPLETED"
    return f"{number}|{times}|{partition}|{tres}||{name}\n" + f"{number}.0|{times}||{tres}|{usage}|step\n" * bool(usage)


def history(path, count=40, gap_s=200, large_every=0, **fields):
    """Jobs of about 800 s, so the usual gap asks for four GPUs."""
    draw, rows = random.Random(0), []
    for number in range(count):
        own = {"tres": "gres/gpu=2"} if large_every and number % large_every == 0 else {}
        rows.append(job_rows(number + 1, number * gap_s, draw.randint(400, 1200), **fields | own))
    path.write_text(HEADER + "".join(rows))
    return path
