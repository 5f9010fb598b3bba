"""An emulation of `nvidia-cuda-mps-control`, with its documented options and the commands that we use.

There is no CUDA here, so a client is any process of the daemon's user that has the pipe directory and a thread cap in
its environment. Like the real one, the server is a process of its own that stays until `quit`.
"""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_PIPES = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
_ADDRESS = str(Path(_PIPES) / "control")


def _clients() -> list[int]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            variables = process.environ() if process.uids().real == os.getuid() else {}
            if variables.get("CUDA_MPS_PIPE_DIRECTORY") == _PIPES and "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" in variables:
                found.append(process.pid)
    return found


def _answer(words: list[str], server: int, terminated: set[int]) -> str:
    match words:
        case ["get_server_list"]:
            return f"{server}\n"
        case ["get_server_status", pid] if pid == str(server):
            return "ACTIVE\n"
        case ["get_client_list", pid] if pid == str(server):
            return "".join(f"{client}\n" for client in _clients() if client not in terminated)
        case ["terminate_client", pid, client] if pid == str(server) and client.isdecimal():
            terminated.add(int(client))
            return "0\n"
    return "Invalid command\n"


def _serve(listener: socket.socket) -> None:
    (Path(_PIPES) / "nvidia-cuda-mps-control.pid").write_text(f"{os.getpid()}\n")
    server = subprocess.Popen(["nvidia-cuda-mps-server", "infinity"], executable="sleep")
    terminated: set[int] = set()
    words: list[str] = []
    while words != ["quit"]:
        with suppress(ConnectionError), listener.accept()[0] as connection:
            words = connection.recv(4096).decode().split()
            with (Path(os.environ.get("CUDA_MPS_LOG_DIRECTORY", _PIPES)) / "control.log").open("a") as log:
                print(*words, file=log)
            connection.sendall(b"" if words == ["quit"] else _answer(words, server.pid, terminated).encode())
    server.kill()
    server.wait()
    Path(_ADDRESS).unlink()


def main(arguments: list[str]) -> None:
    if arguments in (["-d"], ["-f"]):
        if Path(_ADDRESS).exists():
            sys.exit("An instance of this daemon is already running")
        listener = socket.create_server(_ADDRESS, family=socket.AF_UNIX)
        if arguments == ["-f"] or not os.fork():
            _serve(listener)
        return
    for line in filter(str.strip, sys.stdin):
        with socket.socket(socket.AF_UNIX) as connection:
            if connection.connect_ex(_ADDRESS):
                sys.exit("Cannot find MPS control daemon process")
            connection.sendall(line.encode())
            sys.stdout.write(connection.makefile().read())


if __name__ == "__main__":
    main(sys.argv[1:])
