"""Writes a job's first order on one machine just as another looks for it: `first_order.py write|read ADDRESS`.

The reader prints how often the order stayed hidden, and how often it still did once it had been written again.
"""

import random
import socket
import sys
import time
from pathlib import Path

from slurm_miso.model.messages import Order, Verb
from slurm_miso.spool.files import read_message, write_message

ROUNDS, PORT, FOLDER = 300, 7811, Path.home() / "first-orders"


def write(address):
    FOLDER.mkdir()
    for number in range(ROUNDS):
        (FOLDER / str(number)).mkdir()
    with socket.create_server((address, PORT)) as server, server.accept()[0].makefile("rw") as reader:
        for line in reader:
            write_message(FOLDER / line.strip() / "1.json", Order(0, 1, Verb.SAVE, ""))
            print(file=reader, flush=True)


def read(address):
    def is_seen(number, writer):
        print(number, file=writer, flush=True)
        time.sleep(random.uniform(0, 0.02))
        for _ in range(3):
            read_message(FOLDER / str(number) / "1.json", Order, max_bytes=999)
        writer.readline()  # the order has been written
        return read_message(FOLDER / str(number) / "1.json", Order, max_bytes=999)

    with socket.create_connection((address, PORT)).makefile("rw") as writer:
        again = [is_seen(number, writer) for number in range(ROUNDS) if not is_seen(number, writer)]
    print(len(again), again.count(None))


{"write": write, "read": read}[sys.argv[1]](sys.argv[2])
