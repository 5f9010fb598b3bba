"""Made-up accounting records."""

import random
from datetime import datetime, timedelta

HEADER = "JobID|User|Submit|Start|End|State|Partition|NodeList|AllocTRES|TRESUsageInMax|JobName\n"


def job_rows(number, submit_s, duration_s, tres="gres/gpu=1", usage="", name="train", user="ann", node="", step="0"):
    start, end = (
        (datetime(2025, 3, 1) + timedelta(seconds=it)).isoformat() for it in (submit_s, submit_s + duration_s)
    )
    times = f"{start}|{start}|{end}|COMPLETED"
    rows = f"{number}|{user}|{times}|gpu|{node}|{tres}||{name}\n"
    return rows + f"{number}.{step}||{times}||{node}|{tres}|{usage}|step\n" if usage else rows


def history(path, count=40, gap_s=200, large_every=0, **fields):
    """Jobs of about 800 s, so the usual gap asks for four GPUs."""
    draw, rows = random.Random(0), []
    for number in range(count):
        own = {"tres": "gres/gpu=2"} if large_every and number % large_every == 0 else {}
        rows.append(job_rows(number + 1, number * gap_s, draw.randint(400, 1200), **fields | own))
    path.write_text(HEADER + "".join(rows))
    return path
