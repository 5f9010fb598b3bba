"""Every call of `slurm_miso.job` that the released commit, e6250e5, accepts is still accepted, and means the same."""

import ast
from pathlib import Path

import pytest

from slurm_miso import job

RELEASED = {
    "__init__": [
        "steps(items, save=None, total=None, done=None)",
        "begin(done=None, total=None, *, can_save=True, ranks=1, resumed_from=None)",
        "advance(batches=1)",
        "save_requested()",
        "is_being_preempted()",
        "save_and_exit(save=lambda: None)",
        "pin(reason)",
        "report_memory(peak_mib)",
        "checkpoint_dir()",
        "atomic_path(path)",
    ],
    "torch": ["epochs(count, loader, *parts, **named_parts)", "steps(count, *parts, **named_parts)"],
    "lightning": ["fit(trainer, *arguments, **options)"],
    "transformers": ["train(trainer, **options)"],
}


def parameters_of(function):
    """The positional parameters in order, and the keyword-only ones, each with its default if it has one."""
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults

    def described(parameters, defaults):
        return [(it.arg, default and ast.unparse(default)) for it, default in zip(parameters, defaults, strict=True)]

    return described(positional, defaults), described(arguments.kwonlyargs, arguments.kw_defaults)


@pytest.mark.parametrize(("module", "signature"), [(name, it) for name, own in RELEASED.items() for it in own])
def test_a_function_has_only_gained_optional_parameters(module, signature):
    before = ast.parse(f"def {signature}: ...").body[0]
    # Read from the source, so that the adapters' frameworks need not be installed.
    source = ast.parse(Path(job.__file__).with_name(f"{module}.py").read_text())
    (now,) = [it for it in source.body if isinstance(it, ast.FunctionDef) and it.name == before.name]
    (old_positional, old_keywords), (positional, keywords) = parameters_of(before), parameters_of(now)

    assert positional[: len(old_positional)] == old_positional
    added = {*positional[len(old_positional) :], *keywords}
    assert set(old_keywords) <= added
    assert all(default for _, default in added)
    if before.args.vararg:
        assert now.args.vararg and positional == old_positional
    if before.args.kwarg:
        assert now.args.kwarg


def test_the_status_of_a_program_that_has_saved():
    assert job.SAVED_EXIT == 75
