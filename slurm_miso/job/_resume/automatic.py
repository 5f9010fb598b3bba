"""Applies the Lightning and Trainer adapters to a program that does not mention them."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import sys
from pathlib import Path
from typing import Any, Iterator

from slurm_miso import job
from slurm_miso.job._resume.errors import say
from slurm_miso.job._resume.imports import after_import, is_user_module

_depth = 0


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """While an adapter is at work, so that it is not applied twice."""
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1


def install() -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(f"{package}.trainer.trainer", _adapt_lightning)
    after_import("transformers.trainer", _adapt_trainer)


def _applies() -> bool:
    training = sys.modules.get("slurm_miso.job._resume.training")
    return not _depth and not (training and training.Training.is_inside_an_item) and not _saves_by_itself()


def _saves_by_itself() -> bool:
    """The program may answer a resize in a callback of its own, which has not run yet."""
    if job._session and job._session.can_save and "slurm_miso.job._resume.training" not in sys.modules:
        return True
    files = (vars(sys.modules[name]).get("__file__") for name in list(sys.modules) if is_user_module(name))
    for source in (Path(file) for file in files if file and file.endswith(".py")):
        if line := _line_that_saves(source):
            say(f"{source.name}:{line} uses job.save_and_exit, so the program and not the adapter saves for a resize")
            return True
    return False


def _line_that_saves(source: Path) -> int | None:
    content = source.read_bytes() if source.is_file() else b""
    if b"save_and_exit" not in content:
        return None
    nodes = list(ast.walk(ast.parse(content)))
    names_of_job = {"job"} | {it.asname for it in nodes if isinstance(it, ast.alias) and it.name.endswith("job")}
    imports_ours = any("slurm_miso" in ast.dump(it) for it in nodes if isinstance(it, (ast.Import, ast.ImportFrom)))
    if not imports_ours:
        return None
    for node in nodes:
        is_imported = isinstance(node, ast.alias) and node.name == "save_and_exit"
        owner = node.value if isinstance(node, ast.Attribute) and node.attr == "save_and_exit" else None
        if is_imported or getattr(owner, "id", getattr(owner, "attr", "")) in names_of_job:
            return int(getattr(node, "lineno", 1))
    return None


def _adapt_lightning(module: Any) -> None:
    original = module.Trainer.fit

    @functools.wraps(original)
    def fit(trainer: Any, *arguments: Any, **options: Any) -> Any:
        if not _applies():
            return original(trainer, *arguments, **options)
        from slurm_miso.job._resume.lightning_fit import resizable_fit

        with suspended(), resizable_fit(trainer):
            return original(trainer, *arguments, **options)

    module.Trainer.fit = fit


def _adapt_trainer(module: Any) -> None:
    original = module.Trainer.train

    @functools.wraps(original)
    def train(trainer: Any, *arguments: Any, **options: Any) -> Any:
        if not _applies():
            return original(trainer, *arguments, **options)
        from slurm_miso.job._resume.trainer_train import resizable_train

        named = dict(zip(list(inspect.signature(original).parameters)[1:], arguments), **options)
        with suspended():
            return resizable_train(trainer, functools.partial(original, trainer), named)

    module.Trainer.train = train
