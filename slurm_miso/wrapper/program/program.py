"""One start of the user's program: its process, its progress, and whether it can save."""

import glob
import math
import os
import signal
import threading
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from slurm_miso.job import _slurm_step
from slurm_miso.wrapper.continuity.resume import Position
from slurm_miso.wrapper.program import processes, sharing
from slurm_miso.wrapper.program.channel import Channel, Member, Packet, ProgramRequest
from slurm_miso.wrapper.program.meter import Meter
from slurm_miso.wrapper.program.output import Relay, had_gpu_fault, ran_out_of_memory
from slurm_miso.wrapper.program.spec import CannotStart, Spec
from slurm_miso.wrapper.protocol import Exit

Defer = Callable[[Callable[[], None]], None]  # runs a call in the wrapper's main thread
PYTHON_IGNORES = (signal.SIGPIPE, signal.SIGXFSZ)
THROUGH_SRUN_S = 0.2  # nothing tells when srun has written a step's output
_SEARCH_S = 0.5
_PORTABLE = str(Path(__file__).parents[2] / "portable")
_SECOND_TRAINING = (
    "its command starts a second training, which has the same checkpoint directory as the first "
    "(give each its own `slurm-miso run --stage NAME`)"
)


def environment_for(spec: Spec) -> dict[str, str]:
    added = {"PYTHONPATH": os.pathsep.join(filter(None, (_PORTABLE, os.environ.get("PYTHONPATH"))))}
    return {**os.environ, **added, **({"SLURM_MISO_STAGE": spec.stage} if spec.stage else {})}


class Program:
    def __init__(
        self,
        spec: Spec,
        defer: Defer,
        on_exit: Callable[[], None],
        *,
        variables: Mapping[str, str] | None = None,
        on_request: Callable[[Member, ProgramRequest], None] = lambda *_: None,
    ) -> None:
        self._spec, self._defer, self._variables = spec, defer, variables or {}
        self._lead: Packet | None = None  # the latest packet of the process whose batches are counted
        self._advanced_s = 0.0  # when its count last changed
        self._asked_s: float | None = None
        self._is_cancelled, self._advances_since_cancel = False, 0
        self._is_in_step = _slurm_step.is_in_step(os.environ)
        self.a_training_has_finished = self.has_failed_an_allocation = False
        self.meter = Meter()
        self.total = spec.total
        self.stop: int | None = None
        self.peak_mib = 0
        self.startup_s: float | None = None
        self.status: int | None = None  # negative for a signal
        self._members: dict[Member, Packet] = {}
        self._uses_job = self._confirmed = self._a_training_has_ended = self.has_declared_a_save = False
        self._withdrawn_because = ""
        self._listener: int | None = None
        self._searched_s = 0.0
        self._files_when_asked: Mapping[str, object] | None = None
        self._ending: threading.Thread | None = None
        self._stopped: int | None = None  # a shell that waits for the listener
        self._statuses: list[int] = []  # the command's exit status, and any that a shell has hidden

        self._channel = Channel(lambda member, packet: defer(lambda: self._on_packet(member, packet)), on_request)
        self._marks = {"SLURM_MISO_SOCKET": self._channel.name}
        self._started_s = time.monotonic()
        self._relays = self._open_relays()
        self.pid = self._spawn()
        threading.Thread(target=self._await_exit, args=(on_exit,), daemon=True).start()

    def _open_relays(self) -> dict[int, Relay]:
        def relay(target: int) -> Relay:
            return Relay(target, self._spec.progress, lambda *sample: self._defer(lambda: self._on_line(*sample)))

        errors = relay(2)
        if os.path.sameopenfile(1, 2):
            return {1: errors, 2: errors}  # one pipe keeps the two streams in order
        return {1: relay(1), 2: errors} if self._spec.progress else {2: errors}

    def _spawn(self) -> int:
        spec, environment = self._spec, {**environment_for(self._spec), **self._variables, **self._marks}
        if spec.signal:
            environment["SLURM_MISO_SIGNAL"] = str(int(spec.signal))
        if spec.progress:
            environment.setdefault("PYTHONUNBUFFERED", "1")
        if (run_id := environment.get("SLURM_MISO_RUN_ID")) and "PYTHONHASHSEED" not in environment:
            # Python orders a set of strings by their hashes, which otherwise differ each time that it starts.
            environment["PYTHONHASHSEED"] = environment["SLURM_MISO_HASH_SEED"] = str(zlib.crc32(os.fsencode(run_id)))
        if job_id := environment.get("SLURM_JOB_ID"):
            # TaskProlog restores Python's variables from these, for an `srun` whose --export has left them out.
            environment |= {"SLURM_MISO_WRAPPED_JOB": job_id, "SLURM_MISO_PYTHONPATH": _PORTABLE}
        redirects = [(os.POSIX_SPAWN_DUP2, relay.inlet, target) for target, relay in self._relays.items()]
        try:
            return os.posix_spawnp(
                spec.command[0],
                spec.command,
                environment,
                file_actions=redirects,
                setsigmask=(),
                setsigdef=PYTHON_IGNORES,
            )
        except OSError as error:
            raise CannotStart.of(spec.command[0], error) from error
        finally:
            for relay in set(self._relays.values()):
                relay.start()

    def _await_exit(self, on_exit: Callable[[], None]) -> None:
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        if self._ending:
            self._ending.join()
        for relay in set(self._relays.values()):
            relay.finish()
        self._channel.close()
        self.status = status
        self._statuses.append(status)
        self._defer(on_exit)

    def _count(self, at_s: float, batches: int, *, has_saved: bool = False) -> None:
        # The report of a save may include batches from before it. They do not show that the program has been training.
        if batches != self.meter.latest and not has_saved:
            self._advanced_s = time.monotonic()
            self._advances_since_cancel += 1
            if self._is_cancelled and self._advances_since_cancel > 1:
                self._asked_s = None
        self.meter.add(at_s, batches)
        if self.startup_s is None and self.meter.is_working:
            self.startup_s = time.monotonic() - self._started_s

    def _on_line(self, at_s: float, batches: int, total: int | None) -> None:
        if not self._uses_job:
            self.total = self._spec.total or total
            self._count(at_s, batches)

    def _on_packet(self, member: Member, packet: Packet | None) -> None:
        if not packet:
            last = self._members.pop(member, None)
            self._a_training_has_ended |= bool(last and last.signal and not last.saved)
            self.a_training_has_finished |= bool(last and last.signal and last.finished)
            return
        before = self._members.get(member)
        if self._a_training_has_ended and packet.signal and not (before and before.signal):
            self._withdrawn_because = _SECOND_TRAINING
        self._members[member] = packet
        self.has_declared_a_save |= bool(packet.signal)
        self._is_in_step |= packet.in_step
        self._withdrawn_because = self._withdrawn_because or packet.pinned_because
        self.peak_mib = max(self.peak_mib, sum(known.peak_mib for known in self._members.values()))
        if member == next(iter(self._members)):
            if not self._uses_job:
                self._uses_job, self.meter = True, Meter()
            self._lead, self.total, self.stop = packet, self._spec.total or packet.total, packet.stop
            self._count(packet.at_s, packet.batches, has_saved=packet.saved)
        if packet.saved and sum(known.saved for known in self._members.values()) >= packet.ranks:
            self._release_savers()

    def _release_savers(self) -> None:
        savers = [member for member, packet in self._members.items() if packet.saved]
        pids = [member.pid for member in savers]
        self._confirmed = True
        launchers = processes.hold_launchers(self.pid, pids, self._marks)
        ending = threading.Thread(target=processes.end_after_save, args=(pids, launchers), daemon=True)
        ending.start()
        self._ending = ending
        for member in savers:
            member.send(b"exit")

    @property
    def counts_from_zero(self) -> bool:
        """It counts only the batches of this start, as it does with a plain iterator."""
        return self._uses_job and self.meter.first == 0 and not (self._lead and self._lead.spans_runs)

    @property
    def position(self) -> Position | None:
        if self._lead:
            return Position(self._lead.batches, self._lead.stop, self._lead.spans_runs)
        if self.meter.first is None:
            return None
        return Position(self.meter.latest, spans_runs=not self.meter.has_gone_back)

    @property
    def has_shown_its_start(self) -> bool:
        """Whether `start_position` is final. A program may correct its count until it has done a batch."""
        if self._lead:
            return self._lead.batches != self._lead.began_at or self._lead.saved or self._lead.finished
        if self._spec.progress:
            return self.meter.second is not None or (self.status is not None and self.meter.first is not None)
        return self._listener is not None

    @property
    def start_position(self) -> Position | None:
        if self._lead:
            return Position(self._lead.began_at, self._lead.stop, self._lead.spans_runs)
        if self.meter.first is None:
            return None
        # A progress bar may show 0 before it jumps to where the program has resumed.
        return Position(self.meter.first or self.meter.second or 0, spans_runs=True)

    @property
    def resumed_from(self) -> str:
        return self._lead.resumed_from if self._lead else ""

    @property
    def checkpoint_dir(self) -> str:
        return self._lead.checkpoint_dir if self._lead else ""

    @property
    def is_adapted(self) -> bool:
        return bool(self._lead and self._lead.is_adapted)

    @property
    def sees_failed_allocations(self) -> bool:
        return bool(self._lead and self._lead.sees_failed_allocations)

    @property
    def shared_file(self) -> str:
        return next((packet.shared_file for packet in self._members.values() if packet.shared_file), "")

    @property
    def can_go_back(self) -> bool:
        """Whether it can save without exiting, and a later run can take back what it writes after that."""
        return self.is_adapted and not self.shared_file

    def seconds_to_finish(self) -> float:
        """Infinite if its end is unknown."""
        end = self.stop or self.total
        return self.meter.seconds_until(end) if end else math.inf

    def has_its_own_use_for(self, number: int) -> bool:
        """As Lightning has for SIGUSR1, on which it saves and requeues the job. `job` has then taken another signal."""
        registered = {member.pid: packet.signal for member, packet in self._members.items() if packet.signal}
        if not registered:
            return not self.can_save() and processes.catches(self.pid, number)
        return any(it != number and processes.catches(pid, number) for pid, it in registered.items())

    def end(self) -> None:
        """For a resumed run that must not train on."""
        processes.signal_family(signal.SIGKILL)

    @property
    def stalled_since_s(self) -> float | None:
        """When it last made progress, if it has been asked to save and has not clearly gone back to training."""
        return None if self._asked_s is None else max(self._asked_s, self._advanced_s)

    @property
    def was_cut_short_by_sigterm(self) -> bool:
        """In the grace time a step gets SIGTERM, on which Lightning and many programs exit with 0 before their end."""
        end = self.total or self.stop
        return self._is_in_step and self.has_declared_a_save and not (end and self.meter.latest >= end)

    @property
    def pinned_because(self) -> str:
        packets = self._members.values()
        if any(packet.signal and max(packet.world, len(packets)) > packet.ranks for packet in packets):
            return "it has several processes that do not save together"
        return self._withdrawn_because

    def can_save(self) -> bool:
        if self.pinned_because:
            return False
        if self._confirmed:
            return True
        if any(packet.signal for packet in self._members.values()):
            return all(packet.signal and packet.ranks == len(self._members) for packet in self._members.values())
        return self._find_listener() is not None

    def _find_listener(self) -> int | None:
        """A program that is still starting has no handler yet, and the signal would kill it."""
        number = self._spec.signal
        if not number or (self._spec.progress and self.meter.first is None):
            return None
        if self._files_when_asked is not None and self._listener and not processes.catches(self._listener, number):
            return self._listener  # it has received our signal and is exiting
        if not (self._listener and processes.catches(self._listener, number)):
            self._listener = None
            if time.monotonic() > self._searched_s + _SEARCH_S and self.status is None:
                self._searched_s = time.monotonic()
                self._listener = processes.listener(self.pid, number, self._marks)
                self.has_declared_a_save |= bool(self._listener)
                self._is_in_step |= bool(self._listener and processes.is_in_step(self._listener))
        return self._listener

    def ask_to_save(self, *, has_had: int | None = None, is_preempted: bool = False) -> None:
        """`has_had` is a signal that has just reached the program without our help."""
        if is_preempted and self._is_in_step and self._spec.signal == signal.SIGTERM:
            has_had = signal.SIGTERM
        if self._asked_s is None:
            self._asked_s = time.monotonic()
        self._is_cancelled = False
        registered = {member: packet.signal for member, packet in self._members.items() if packet.signal}
        for member, number in registered.items():
            member.send(b"save")
            if processes.catches(member.pid, number):  # a library may have restored the default action, which kills
                processes.send(member.pid, number)
        # A second signal tells many programs to stop without saving.
        if not registered and self._files_when_asked is None and self._listener and self._spec.signal:
            self._files_when_asked = self._saved_files()
            self._stopped = processes.watch_hidden_status(self.pid, self._listener, self._marks, self._statuses.append)
            if has_had != self._spec.signal:
                processes.send(self._listener, self._spec.signal)

    def ask_for_checkpoint(self) -> None:
        """Only one rank is asked. It tells the others, which would otherwise ask for a second save."""
        if self._members:
            next(iter(self._members)).send(b"checkpoint")

    def await_output(self) -> None:
        """While the program waits: returns when what it has printed is in its files."""
        if self._is_in_step:
            time.sleep(THROUGH_SRUN_S)
        processes.wait_until(lambda: all(relay.has_passed_all_on() for relay in self._relays.values()), _SEARCH_S)

    def pass_on(self, number: int) -> None:
        processes.send(self.pid, number)
        if self.pid == self._stopped:
            processes.send(self.pid, signal.SIGCONT)

    def cancel_save(self) -> None:
        self._is_cancelled, self._advances_since_cancel = True, 0
        for member in self._members:
            member.send(b"cancel")

    def _saved_files(self) -> dict[str, object]:
        found: dict[str, object] = {}
        pattern = self._spec.saved_file
        if not pattern:
            return found
        for name in {pattern, *glob.glob(pattern)}:  # noqa: PTH207 - the pattern may be absolute
            with suppress(OSError):
                status = Path(name).stat()
                found[name] = status.st_ino, status.st_mtime_ns, status.st_size
        return found

    def how_it_ended(self) -> Exit:
        if self._confirmed:
            return Exit.SAVED
        if self._files_when_asked is not None and self._has_saved_status():
            written = self._saved_files().items() - self._files_when_asked.items()
            if written or not self._spec.saved_file:
                return Exit.SAVED
        if self._withdrawn_because == _SECOND_TRAINING:
            return Exit.OTHER
        if self.has_failed_an_allocation:
            return Exit.OUT_OF_MEMORY
        errors = self._relays[2].tail.decode(errors="replace")
        needs_another_slice = ran_out_of_memory(errors) or (sharing.is_shared() and had_gpu_fault(errors))
        return Exit.OUT_OF_MEMORY if self.status and needs_another_slice else Exit.OTHER

    def _has_saved_status(self) -> bool:
        return any(self._spec.saved_exit in (it, 128 - it if it < 0 else None) for it in self._statuses)

    @property
    def was_warned_too_early(self) -> bool:
        """Slurm signals every process of a step, also one that is still starting and has no handler."""
        has_begun = self.has_declared_a_save or self.meter.first is not None
        return self.status in (-signal.SIGUSR1, 128 + signal.SIGUSR1) and not has_begun

    @property
    def broke_its_promise(self) -> bool:
        """The program got our signal and then failed, with no sign of a checkpoint."""
        return self._files_when_asked is not None and bool(self.status) and self.how_it_ended() is Exit.OTHER
