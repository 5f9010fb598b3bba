"""What the daemon writes for others to read: the board, the stories, the histories, and the gate's sizes."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from slurm_miso.config import Config
from slurm_miso.control.reconcile import Decision
from slurm_miso.control.tick import World
from slurm_miso.model.board import Board, Event, Story
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.history import History, Likeness
from slurm_miso.model.messages import NodeReport, SliceState
from slurm_miso.spool.files import BadMessage, replace_file
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.sweeper import Sweeper

_EVENTS_KEPT = 200
_SWEEP_S = 60
_HEARTBEAT_S = 5


class Publisher:
    def __init__(self, config: Config, spool: Spool) -> None:
        self._config, self._spool = config, spool
        self._board = Board(0.0, "", {})
        self._sweeper, self._swept_s = Sweeper(spool), 0.0
        self._history: dict[int, list[Likeness]] = {}

    def publish(self, world: World, decision: Decision, notices: tuple[str, ...]) -> list[str]:
        """Returns what the operator should hear of."""
        now_s = world.cluster.now_s
        publish_sizes(self._config, world.nodes.values())
        for job, text in decision.events:
            self._add_to_story(job, Event(now_s, text))
        problems = [*_problems(self._config, world), *self._publish_history(decision.ledger.history)]
        if decision.refusal:
            problems, notices = [*problems, decision.refusal], (*notices, decision.refusal)
        board = Board(self._board.written_s, self._config.policy, decision.reasons, notices, world.controls.reloads)
        if board != self._board or now_s > board.written_s + _HEARTBEAT_S:
            self._board = replace(board, written_s=now_s)
            self._spool.write_board(self._board)
        if now_s > self._swept_s + _SWEEP_S:
            self._swept_s = now_s
            self._sweeper.sweep({job.id for job in world.cluster.jobs}, stories_before_s=now_s - self._config.keep_s)
        return problems

    def _publish_history(self, history: History) -> Iterator[str]:
        """A user can spoil their own folder, which must cost nobody else anything."""
        of_user: dict[int, list[Likeness]] = {uid: [] for uid in self._history}
        for entry in history.values():
            of_user.setdefault(entry.uid, []).append(entry)
        for uid, entries in of_user.items():
            try:
                if entries != self._history.get(uid):
                    self._spool.write_history(uid, entries)
            except OSError as error:
                yield f"cannot publish the history of user {uid}: {error.strerror}"
        self._history = {uid: entries for uid, entries in of_user.items() if entries}

    def _add_to_story(self, job: SlurmJob, event: Event) -> None:
        story = None
        with suppress(BadMessage):
            story = self._spool.read_story(job.id)
        events = story.events if story and story.since == job.ticket.since else ()
        self._spool.write_story(job.id, Story(job.ticket.since, (*events, event)[-_EVENTS_KEPT:]))


def publish_sizes(config: Config, nodes: Iterable[NodeReport]) -> None:
    """While any GPU is unaccounted for, the sizes that it had stay on the list."""
    models = {(node.node, gpu.index): gpu.model for node in nodes for gpu in node.gpus}
    managed = [models.get(gpu_id) for gpu_id in config.managed_gpus()]
    sizes = {f"{p.name} {p.compute} {p.memory_mib}" for model in set(managed) if model for p in model.profiles}
    before = set(config.sizes_path.read_text().splitlines()) if config.sizes_path.exists() else set()
    after = sizes if all(managed) else sizes | before
    if after != before:
        replace_file(config.sizes_path, "".join(f"{line}\n" for line in sorted(after)).encode())


def _problems(config: Config, world: World) -> Iterator[str]:
    for node in sorted({node for node, _ in config.managed_gpus()}):
        if node not in world.cluster.nodes:
            yield f"the configuration lists {node}, which Slurm does not know"
        elif node not in world.nodes:
            yield f"{node} has not reported its GPUs. Run there: slurm-miso node sync"
    for report in world.nodes.values():
        for gpu in report.gpus:
            if gpu.problem:
                yield f"{report.node}: {gpu.problem}"
            for found in gpu.slices:
                if found.state is SliceState.STUCK:
                    yield f"{report.node}: the slice of job {found.job_id} is stuck: {found.note}"
