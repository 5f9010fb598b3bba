"""A rehearsed or calibrated program changes no file, whether root or an ordinary user runs it."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from tests.helpers import MISO

NOBODY, PROJECT_GROUP = 65534, 4242
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs other users, or mounts")
COUNT = "i=0; while :; do echo step $((i += 1)); sleep 0.01; done"


class Site:
    """A user's working directory, home, and results, which no argument or variable names."""

    def __init__(self, top, user):
        self.top, self.user = top, user
        self.work, self.home, self.results = top / "work", top / "home", top / "scratch/me"
        for directory in (self.work / "out", self.home / ".cache", self.results):
            directory.mkdir(parents=True)
            for name in ("a", "b", "c", "d"):
                (directory / name).write_text("real")
        for path in top.rglob("*"):
            os.chown(path, user or -1, user or -1)

    def files(self):
        return {path: (path.is_file() and path.read_bytes(), path.stat().st_mode) for path in self.top.rglob("*")}

    def try_script(self, script, *options, front=()):
        """Returns the problem of a calibration trial, which is empty if the script succeeded."""
        (self.work / "program.sh").write_text(f"set -e\n{script}\n{COUNT}\n")
        before = self.files()
        trial = "calibrate", "--here", "--seconds=0.1", r"--progress=step (\d+)", *options, "sh", "program.sh"
        as_user = ["setpriv", f"--reuid={self.user}", f"--regid={self.user}", f"--groups={PROJECT_GROUP}"]
        done = subprocess.run(
            [*front, *(as_user if self.user else []), *MISO, *map(str, trial)],
            cwd=self.work,
            env={"HOME": str(self.home), "PATH": f"{self.top}/bin:{os.defpath}"},
            capture_output=True,
            text=True,
        )
        print(done.stderr)
        assert self.files() == before
        return json.loads(done.stdout)["problem"]

    def give_to_the_project(self, directory):
        for path in (directory, *directory.rglob("*")):
            os.chown(path, 0, PROJECT_GROUP)
            path.chmod(0o2775 if path.is_dir() else 0o664)


@pytest.fixture(params=[None, pytest.param(NOBODY, marks=needs_root)], ids=["caller", "nobody"])
def site(request, open_directory):
    # An overlay of /tmp could not copy a directory of root's for another user.
    os.chown(open_directory, request.param or -1, request.param or -1)
    return Site(open_directory, request.param)


@pytest.fixture
def ordinary_site(open_directory):
    return Site(open_directory, NOBODY)


def after_mounting(commands):
    return "unshare", "--mount", "sh", "-ec", f'{commands}; exec "$@"', "sh"


def test_every_kind_of_write_works_and_changes_nothing(site):
    (site.work / "link").symlink_to(site.results / "a")
    script = f"""
        echo new > link
        for folder in out ~/.cache {site.results}; do
            (cd $folder; echo new >> a; rm b; mv c e; chmod 600 d; ln d f; mkdir g; grep -q new a)
        done
        rm -r out; echo > /dev/null; mktemp; mktemp -p /dev/shm {site.top.name}.XXX
    """
    assert site.try_script(script) == ""
    assert not [name for name in os.listdir("/dev/shm") if name.startswith(site.top.name)]  # noqa: PTH208


def test_a_directory_can_be_renamed_in_a_copy(site):
    script = f"""{sys.executable} -c 'import os; os.rename("out", "old")'; grep real old/a; test ! -e out"""
    assert "add --copy" in site.try_script(script)
    assert site.try_script(script, "--copy") == ""


def test_a_socket_can_still_be_reached(site):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(site.top / "socket"))
        (site.top / "socket").chmod(0o777)
        server.listen()
        connect = f'import socket; socket.socket(socket.AF_UNIX).connect("{site.top}/socket")'
        assert site.try_script(f"{sys.executable} -c '{connect}'") == ""


def test_srun_is_refused_even_if_the_program_ignores_its_failure(site):
    (site.top / "bin").mkdir()
    shutil.copy("/bin/true", site.top / "bin/srun")
    assert "the command uses srun, which was refused" in site.try_script(f"{site.top}/bin/srun true || true")


@needs_root
def test_other_mounts_are_visible_and_protected(site):
    data, shelf = site.work / "my data", site.top / "shelf"
    data.mkdir(), shelf.mkdir()
    (shelf / "hidden").mkdir(), (site.results / "hidden").mkdir()
    os.chown(site.results / "hidden", site.user or -1, site.user or -1)
    binds = f"mount --bind {site.results} '{data}'; mount --bind {site.results} {shelf}"
    front = after_mounting(f"mount -t tmpfs none {shelf}/hidden; {binds}")
    script = f"grep real 'my data/a'; for file in 'my data/a' {shelf}/hidden/b out/a new; do echo new > \"$file\"; done"
    assert site.try_script(script, front=front) == ""


@needs_root
def test_a_directory_that_stays_read_only_is_named_with_its_remedy(site):
    (site.results / "mounted").mkdir()
    front = after_mounting(f"mount -t tmpfs none {site.results}/mounted")
    script = f"echo new > {site.results}/a"
    problem = site.try_script(script, front=front)
    assert f"could not write {site.results}/a" in problem and problem.endswith(f"--isolate {site.results}")
    assert site.try_script(script, "--isolate", site.results, front=front) == ""


@needs_root
def test_a_working_directory_of_a_project_can_be_written(ordinary_site):
    ordinary_site.give_to_the_project(ordinary_site.work)
    assert ordinary_site.try_script("echo new >> out/a; grep real out/a; rm out/b; mkdir out/new; echo > new") == ""


@needs_root
def test_results_of_a_project_need_isolate(ordinary_site):
    site = ordinary_site
    (site.results / "large").write_bytes(bytes(17 << 20))
    site.give_to_the_project(site.results)
    script = f"echo new > {site.results}/large"
    assert site.try_script(script).endswith(f"--isolate {site.results}")
    assert site.try_script(script, "--isolate", site.results) == ""


@needs_root
def test_nothing_runs_where_the_kernel_refuses_a_namespace(open_directory):
    front = "setpriv", "--bounding-set=-sys_admin"
    problem = Site(open_directory, None).try_script("echo new > out/a", front=front)
    assert problem.startswith("cannot protect your files from the program, so it was not run")
