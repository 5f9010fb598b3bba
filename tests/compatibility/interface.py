"""Describes the interface of whichever slurm_miso is on the path: the released one to record it, ours to check it."""

import ast
import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import click
import msgspec

import slurm_miso
from slurm_miso.cli import main
from slurm_miso.config import Config

PACKAGE = Path(slurm_miso.__file__).parent
ADAPTERS = ["slurm_miso.job.torch", "slurm_miso.job.lightning", "slurm_miso.job.transformers"]
PUBLIC_MODULES = ["slurm_miso.job", *ADAPTERS, "slurm_miso.sandbox.emulator"]


def signatures(module):
    """Read from the source, so that the adapters' frameworks need not be installed."""
    found = {}
    for node in ast.parse(Path(importlib.util.find_spec(module).origin).read_text()).body:
        if isinstance(node, ast.FunctionDef):
            found[node.name] = _parameters(node.args)
        elif isinstance(node, ast.ClassDef):
            methods = [it for it in node.body if isinstance(it, ast.FunctionDef)]
            found |= {f"{node.name}.{method.name}": _parameters(method.args) for method in methods}
    return {name: it for name, it in found.items() if not re.search(r"^_|\._(?!_init__)", name)}


def _parameters(arguments):
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults

    def written(parameters, defaults):
        pairs = zip(parameters, defaults, strict=True)
        return [it.arg + (f"={ast.unparse(default)}" if default else "") for it, default in pairs]

    return {
        "positional": written(positional, defaults),
        "keyword": written(arguments.kwonlyargs, arguments.kw_defaults),
        "variadic": ["*"] * bool(arguments.vararg) + ["**"] * bool(arguments.kwarg),
    }


def commands(command=main, path="slurm-miso"):
    """For each command, how each of its options is typed, and its arguments in order."""
    context = click.Context(command)
    options, arguments = {}, []
    for parameter in command.params:
        facts = {"required": parameter.required, "repeats": parameter.multiple or parameter.nargs == -1}
        if isinstance(parameter, click.Argument):
            arguments.append(facts)
            continue
        default = parameter.default
        facts |= {
            "takes_value": not parameter.is_flag,
            "default": default if isinstance(default, str | int | float | list) else None,
            "choices": list(getattr(parameter.type, "choices", ())),
            "variables": [parameter.envvar] if isinstance(parameter.envvar, str) else list(parameter.envvar or ()),
        }
        options |= {spelling: {key: it for key, it in facts.items() if it} for spelling in parameter.opts}
        options |= {spelling: {} for spelling in parameter.secondary_opts}
    found = {path: {"options": options, "arguments": arguments}}
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        found |= commands(command.get_command(context, name), f"{path} {name}")
    return found


def configuration():
    return json.loads(msgspec.json.encode(Config(spool="/var/spool/slurm-miso")))


def variables():
    """Every SLURM_MISO_ variable that the package or the hooks read or set."""
    sources = [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.c"), *PACKAGE.parent.glob("prolog_epilog/*")]
    return sorted({name for path in sources for name in re.findall(r"SLURM_MISO_[A-Z_]*[A-Z]", path.read_text())})


def fields_of(value, path=""):
    """Each field of a JSON value, as in "jobs[].job_id"."""
    if isinstance(value, list):
        return sorted({field for item in value for field in fields_of(item, f"{path}[]")})
    names = {f"{path}.{key}".lstrip("."): item for key, item in value.items()} if isinstance(value, dict) else {}
    return sorted({*names, *(field for name, item in names.items() for field in fields_of(item, name))})


def offline_outputs(directory):
    """The JSON fields and the files of the commands that need no cluster."""

    def run(*words):
        command = [sys.executable, "-m", "slurm_miso", *words]
        return subprocess.run(command, cwd=directory, capture_output=True, text=True).stdout

    (directory / "trace.csv").write_text(run("generate", "--jobs=4"))
    found = {}
    for line in [
        "simulate --trace=trace.csv --gpus=1 --out=results",
        "simulate --trace=trace.csv --gpus=4 --policy=tiresias:fifo",
        "compare trace.csv --gpus=1 --policy=whole",
        "sweep --policy=whole --load=9 --jobs=3 --gpus=1 --out=sweep",
        "advise trace.csv --gpus=1",
        "trace info trace.csv",
    ]:
        found[line] = fields_of(json.loads(run(*line.split(), "--json")))
    found["rehearse"] = fields_of(json.loads(run("rehearse", "--json", "true")))
    found["files of simulate"] = sorted(path.name for path in (directory / "results").iterdir())
    for name in ("trace.csv", "results/jobs.csv", "results/segments.csv", "sweep/sweep.csv"):
        found[f"columns of {name}"] = (directory / name).read_text().splitlines()[0].split(",")
    return found
