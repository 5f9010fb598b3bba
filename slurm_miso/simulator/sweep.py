"""Runs every policy at every load. Each run is saved when it ends, so that an interrupted sweep can resume."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from slurm_miso.simulator.cases import Case, Policy, Result, run_case
from slurm_miso.simulator.comparison import on_all_cores
from slurm_miso.tables.rows import save_rows

_RESULT = "result.json"


class Point(NamedTuple):
    policy: Policy
    load: float  # jobs an hour

    @property
    def folder(self) -> str:
        return re.sub(r"[:/]", "_", f"{self.policy}_load_{self.load:.12g}")


class _Saved(Struct):
    fingerprint: str
    result: Result


class Sweep:
    def __init__(self, directory: Path, cases: Mapping[Point, Case]) -> None:
        self._directory = directory
        self._cases = {at: replace(it, out=directory / at.folder, wants_plots=True) for at, it in cases.items()}
        self._results = {at: result for at, case in self._cases.items() if (result := _saved(case))}
        self.resumed = len(self._results)

    def run(self, on_result: Callable[[], object]) -> dict[Point, Result]:
        self._directory.mkdir(parents=True, exist_ok=True)
        missing = [at for at in self._cases if at not in self._results]
        for at, result in zip(missing, on_all_cores(_run_and_save, [self._cases[at] for at in missing]), strict=True):
            self._results[at] = result
            on_result()
        results = {at: self._results[at] for at in self._cases}
        rows = rows_of(results)
        columns = list(dict.fromkeys(name for row in rows for name in row))
        save_rows(self._directory / "sweep.csv", columns, ([row.get(name, "") for name in columns] for row in rows))
        return results


def rows_of(results: Mapping[Point, Result]) -> Sequence[dict[str, object]]:
    return [{"policy": it.policy, "load": at.load, **it.figures} for at, it in results.items()]


def _fingerprint(case: Case) -> str:
    """A hash of every input that affects the result, so that a run with other jobs or settings is never reused."""
    inputs = version("slurm-miso"), case.policy, case.workload.records, case.setup, case.settings
    return hashlib.sha256(msgspec.json.encode(inputs, enc_hook=repr, order="deterministic")).hexdigest()


def _saved(case: Case) -> Result | None:
    assert case.out
    with suppress(FileNotFoundError, msgspec.DecodeError):
        saved = msgspec.json.decode((case.out / _RESULT).read_bytes(), type=_Saved)
        if saved.fingerprint == _fingerprint(case):
            return saved.result
    return None


def _run_and_save(case: Case) -> Result:
    """Writes the result last. A truncated result file does not decode, so an interrupted run is repeated."""
    assert case.out
    (case.out / _RESULT).unlink(missing_ok=True)
    result = run_case(case)
    (case.out / _RESULT).write_bytes(msgspec.json.encode(_Saved(_fingerprint(case), result)))
    return result
