"""What `install` says of an installation: in words for an administrator, and in JSON for a program."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from slurm_miso.install.changes import FileChange
from slurm_miso.install.gres.plan import how_to_drain
from slurm_miso.install.install import Installation
from slurm_miso.install.slurm_files.shared import shared_files
from slurm_miso.install.watch_only import only_watches
from slurm_miso.model.words import counted


class InstallReport:
    def __init__(self, installation: Installation, *, edits_slurm: bool, is_dry_run: bool) -> None:
        """Must be made before anything is written."""
        self._installation, self._gres, self._config = installation, installation.gres, installation.config
        self._config_path, self._slurm_conf = installation.site.config_path, Path(installation.manifest.slurm_conf)
        self._edits_slurm, self.is_dry_run = edits_slurm, is_dry_run
        self.has_edited = edits_slurm and not is_dry_run
        self._edit_option = "--fragments" if installation.as_fragments else "--edit-slurm"
        self._outdated = installation.outdated_paths()
        self._only_watches = not edits_slurm and only_watches(self._config, self._slurm_conf)
        self._slurm_changes = [] if self._only_watches else installation.slurm_changes
        self._site_edits = [] if self._only_watches else installation.site_edits

    @property
    def dangers(self) -> list[str]:
        is_repaired = self.has_edited and not self._site_edits
        return self._gres.dangers + ([] if is_repaired else self._gres.repaired_dangers)

    @property
    def _obstacles(self) -> list[str]:
        live = self._gres.live
        unchecked = [f"The nodes were not checked, since {live.error}."] if live and live.error else []
        return self._gres.left or unchecked

    @property
    def _needs_restart(self) -> bool:
        return bool(self._slurm_changes or self._site_edits or self._gres.unloaded)

    @property
    def was_up_to_date(self) -> bool:
        return not (self._outdated or self._needs_restart or self._gres.loaded or self._obstacles or self.dangers)

    def as_json(self) -> dict[str, object]:
        installation = self._installation
        changes_slurm = self._edits_slurm and bool(self._slurm_changes or self._gres.loaded)
        is_controller = "controller" in installation.manifest.roles
        return {
            "up_to_date": self.was_up_to_date,
            "changed": bool(self._outdated) or changes_slurm,
            "own_files": list(map(str, self._outdated)),
            "slurm_edits": diffs_of(self._slurm_changes),
            "site_edits": diffs_of(self._site_edits),
            "restart_slurm": self._needs_restart,
            "dangers": self.dangers,
            "obstacles": self._obstacles,
            "shared_files": shared_files(self._slurm_conf, installation.site.hooks) if is_controller else [],
            "gpus": [
                {"index": card.index, "dedicated": (node, card.index) in self._config.dedicated, "mig_mode": card.mig}
                for node, cards in installation.surveyed.items()
                for card in cards
                if (node, card.index) in self._config.managed
            ],
            "next": self._steps(),
        }

    def lines(self) -> Iterator[str]:
        yield from self._lines_on_own_files()
        if self._only_watches:
            yield "No GPU is managed yet, so Slurm's files stay as they are, and jobs can only be watched."
        elif "controller" in self._installation.manifest.roles:
            yield from self._lines_on_slurm()
        else:
            yield "Slurm's files are edited only on the controller, and are copied from there."
        if steps := self._steps():
            yield "\nNext:"
            yield from (f"{number}. {step}" for number, step in enumerate(steps, 1))

    def _lines_on_own_files(self) -> Iterator[str]:
        installation = self._installation
        for directory in installation.directories:
            yield f"{'Would make' if self.is_dry_run else 'Made'} {directory}/"
        for it in installation.handovers:
            yield f"{'Would give' if self.is_dry_run else 'Gave'} {it.directory}/ to {it.owner.pw_name}"
        for change in installation.changes:
            yield _diff(change) if self.is_dry_run else f"{'Wrote' if change.after else 'Removed'} {change.path}"
        told = {*installation.directories, *(it.directory for it in installation.handovers)}
        told |= {change.path for change in installation.changes}
        for path in (path for path in self._outdated if path not in told):
            yield f"{'Would write' if self.is_dry_run else 'Wrote'} {path}"
        if not self._outdated:
            yield "slurm-miso's own files are up to date."

    def _lines_on_slurm(self) -> Iterator[str]:
        if self._slurm_changes:
            yield f"\n{self._heading_of_edits()}"
            yield from map(_diff, self._slurm_changes)
        if self._site_edits:
            yield "\nYour own files need these edits, and were not touched. Keep the marker comments."
            yield from map(_diff, self._site_edits)
        if not (self._slurm_changes or self._site_edits):
            yield f"Slurm's files are up to date{', apart from the nodes below' if self._gres.left else ''}."
        if self.has_edited and self._gres.loaded:
            yield f"Resumed {','.join(self._gres.loaded)}: Slurm now runs with the new GRES."

    def _heading_of_edits(self) -> str:
        if not self._edits_slurm and self._installation.as_fragments:
            return "Our files beside slurm.conf need these edits, which --fragments makes."
        if not self._edits_slurm:
            return "Slurm's files need these edits. Make them as shown, with the marker comments, or add --edit-slurm."
        if self.is_dry_run:
            return "Would make these edits to Slurm's files."
        return "Made these edits to Slurm's files. `slurm-miso uninstall` reverts them."

    def _steps(self) -> list[str]:
        return self._steps_to_watch() if self._only_watches else list(self._steps_to_act())

    def _steps_to_watch(self) -> list[str]:
        return [
            "On each installed GPU node: systemctl daemon-reload && systemctl enable --now slurm-miso-watch",
            "slurm-miso doctor",
            f"To give jobs slices, list a GPU under [pool] or [gpus] in {self._config_path}, and run this again.",
        ]

    def _steps_to_act(self) -> Iterator[str]:
        gres = self._gres
        yield from self.dangers
        if not self._config.managed:
            yield f"No GPU is managed yet. List one under [pool] or [gpus] in {self._config_path}, and run this again."
        yield from self._installation.manual_steps
        yield from gres.left
        if self.dangers:
            return
        if self._slurm_changes and not self.has_edited and (self._edits_slurm or self._installation.as_fragments):
            yield f"Run `slurm-miso install {self._edit_option}` to make the edits above."
        elif gres.changing and not self.has_edited:
            nodes = ",".join(gres.changing)
            yield f"Before you make these edits by hand, {how_to_drain(nodes)}. {self._edit_option} does that."
        elif self._slurm_changes and not self.has_edited:
            yield f"Make the edits to Slurm's files, by hand or with `slurm-miso install {self._edit_option}`."
        if self._site_edits:
            yield "Make the edits that your own files need, in your templates too, before Slurm is restarted."
        if self._needs_restart:
            yield "Copy Slurm's files to every machine. Stop slurmctld, restart each slurmd, and start slurmctld."
        drained = [*gres.changing, *gres.unloaded]
        if not self.has_edited:
            drained += gres.loaded
        if drained:
            nodes = ",".join(drained)
            yield f"On the controller, run `slurm-miso install {self._edit_option}` again, which resumes {nodes}."
        if self._installation.changes or self._slurm_changes or gres.loaded:
            yield from self._steps_to_start()

    def _steps_to_start(self) -> Iterator[str]:
        config, surveyed = self._config, self._installation.surveyed
        is_controller = "controller" in self._installation.manifest.roles
        off = [(node, card.index) for node, cards in surveyed.items() for card in cards if card.tokens and not card.mig]
        if (config.dedicated or not config.pool) and (is_controller or set(off) & set(config.dedicated)):
            yield "Once Slurm runs with the new GRES, on each node under [gpus]: slurm-miso node enable-mig"
        if is_controller and config.pool:
            yield self._lease_needs()
        if is_controller:
            yield "systemctl daemon-reload && systemctl enable slurm-miso && systemctl restart slurm-miso"
        yield "slurm-miso doctor"

    def _lease_needs(self) -> str:
        config = self._config
        user, most = config.lease_user or "the spool's owner", config.max_leases or len(config.pooled)
        return (
            f"Check [pool] in {self._config_path}: it lists {counted(len(config.pooled), 'GPU')}. Each is borrowed by "
            f"a job of {user}, who must exist on the nodes, have an association if Slurm requires one, and be allowed "
            f"{counted(most, 'one-GPU job')} of {config.lease_s / 60:g} minutes at once. "
            "To use another user, set lease_user."
        )


def diffs_of(changes: Iterable[FileChange]) -> list[dict[str, str]]:
    return [{"path": str(change.path), "diff": change.diff()} for change in changes]


def _diff(change: FileChange) -> str:
    return change.diff().removesuffix("\n")
