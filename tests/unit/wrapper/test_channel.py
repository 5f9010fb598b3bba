"""What the wrapper has heard from a program by the time that it closes their channel."""

import json
import socket

import pytest

from slurm_miso.wrapper.program.channel import Channel


@pytest.mark.parametrize("has_exited", [True, False], ids=["a process that has exited", "one that lives on"])
def test_every_packet_is_delivered_before_close_returns(has_exited):
    heard = []
    channel = Channel(lambda member, packet: heard.append(packet and packet.batches), lambda member, request: None)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as program:
        program.connect(f"\0{channel.name}")
        for batches in range(20):
            program.send(json.dumps({"at_s": 0, "batches": batches}).encode())
        if has_exited:
            program.close()
        channel.close()
        assert heard == [*range(20), None]
