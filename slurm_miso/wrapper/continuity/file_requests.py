"""Answers what a program tells and asks about its files. This runs in the thread of its connection."""

import os

from slurm_miso.job._requests import path_of
from slurm_miso.wrapper.continuity.continuity import Continuity
from slurm_miso.wrapper.program.channel import Member, ProgramRequest


def answer_about_file(continuity: Continuity, member: Member, request: ProgramRequest) -> None:
    path = path_of(request.path)
    match request.topic:
        case "loaded":
            continuity.note_read(path, request.version, may_keep=False)
        case "read_once":
            continuity.inputs.note_read_once(path)
        case "read_again":
            continuity.inputs.note_read_again(path)
        case "written":
            continuity.note_written(path, appends=request.appends, is_in_loop=request.is_in_loop)
        case "keep":
            continuity.note_read(path, request.version, may_keep=True)
            member.send(b"noted")
        case "disregard":
            continuity.inputs.disregard([path])
            member.send(b"noted")
        case "copy":
            _send_copy(continuity, member, path)


def _send_copy(continuity: Continuity, member: Member, path: str) -> None:
    """As a descriptor, since the program may be in a container that cannot see the spool."""
    try:
        copy = continuity.inputs.open_copy(path)
    except OSError:
        member.send(b"lost")
        return
    if copy is None:
        member.send(b"same")
    else:
        member.send_with_file(b"edited", copy)
        os.close(copy)
