import socket
import subprocess
import sys

import pytest


@pytest.mark.parametrize("module", ["slurm_miso.wrapper.log", "slurm_miso.job._resume.errors"])
def test_a_line_in_the_jobs_log_is_one_write_even_if_python_is_unbuffered(module):
    reader, log = socket.socketpair(type=socket.SOCK_DGRAM)  # each write is read by itself
    with reader, log:
        subprocess.run([sys.executable, "-uc", f"from {module} import say; say('hello')"], stderr=log, check=True)
        assert reader.recv(100) == b"slurm-miso: hello\n"
