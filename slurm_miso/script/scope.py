"""The state of one shell: its variables, arguments, options and directory."""

import os
import re
from dataclasses import dataclass, field, replace

from slurm_miso.script.host import SCRATCH_VARIABLES, Host
from slurm_miso.script.problem import TO_A_SHARED_DISK, VOUCH, Problem
from slurm_miso.script.syntax import Line, Statement
from slurm_miso.script.values import SUCCESS, UNKNOWN, Value, joined, one_of

_OF_ONE_SHELL = re.compile(r"[$!_]|S?RANDOM|BASHPID|PPID|SECONDS|EPOCHSECONDS|EPOCHREALTIME")
_OF_ONE_RUN = re.compile(r"SLURMD?_\w+|HOST(NAME)?|(CUDA|NVIDIA)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|CUDA_MPS_\w+")
_OF_THE_JOB = re.compile(
    r"SLURM_(JOB_?ID|ARRAY_\w+|JOB_(NAME|USER|UID|GID|ACCOUNT|QOS|NUM_NODES)|SUBMIT_(DIR|HOST)|CLUSTER_NAME|CONF"
    r"|CPUS_PER_TASK|NTASKS(_PER_NODE)?|NPROCS|NNODES|MEM_PER_(CPU|NODE)|PROCID|LOCALID|NODEID|GPUS\w*|OPEN_MODE"
    r"|MISO_(RUN_ID|WORK_DIR|JOB|SINCE|CHECKPOINTS|STAGE))"
)
# These say where and how fast a program runs, and not what it computes.
_FREE_TO_DIFFER = re.compile(
    r"((APPTAINER|SINGULARITY)ENV_)?(MASTER_(ADDR|PORT)|\w+_NUM_THREADS|(SRUN|SLURM)_CPUS_PER_TASK|NCCL_\w+|GLOO_\w+"
    r"|(CUDA|NVIDIA)_VISIBLE_DEVICES|TMPDIR|TMP|TEMP|XDG_RUNTIME_DIR|MPLCONFIGDIR|CUDA_CACHE_PATH|PS1"
    r"|(TRITON|TORCHINDUCTOR|NUMBA|CUPY)_CACHE_DIR|(APPTAINER|SINGULARITY)_(TMPDIR|CACHEDIR))"
)


def on_local_disk(line: Line, what: str) -> Problem:
    return Problem(line, f"uses {what}, which the next run will not find as it was left", TO_A_SHARED_DISK)


def _variation_of(name: str, line: Line) -> Problem | None:
    if name in SCRATCH_VARIABLES:
        return on_local_disk(line, f"${name}")
    why = f"uses ${name}, which differs in the next run"
    if name in ("!", "_", "PPID", "SECONDS"):  # in another shell, these mean something else
        return Problem(line, why, f"do without it, or {VOUCH}")
    if _OF_ONE_SHELL.fullmatch(name):
        return Problem(line, why, f"write $(slurm-miso once -- bash -c 'echo ${name}'), or use $SLURM_JOB_ID")
    if _OF_ONE_RUN.fullmatch(name) and not _OF_THE_JOB.fullmatch(name):
        return Problem(line, why, f"do without it, or {VOUCH}")
    return None


@dataclass
class Scope:
    host: Host
    directory: Value
    arguments: list[Value] | None  # None if even their number is unknown
    script: Value = field(default_factory=Value)  # $0
    variables: dict[str, list[Value]] = field(default_factory=dict)  # those that the script has set
    assigned_at: dict[str, Line] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    functions: dict[str, list[Statement]] = field(default_factory=dict)  # each body that a name may have
    options: set[str] = field(default_factory=set)
    status: Value = SUCCESS
    may_have_left: bool = False  # a `return` or `break` may have skipped the present line

    def subshell(self) -> "Scope":
        return replace(
            self,
            variables=dict(self.variables),
            assigned_at=dict(self.assigned_at),
            exported=set(self.exported),
            functions=dict(self.functions),
            options=set(self.options),
        )

    def new_shell(self, script: Value, arguments: list[Value]) -> "Scope":
        variables = {name: values for name, values in self.variables.items() if self._is_exported(name)}
        variables["BASH_SOURCE"] = [script]
        exported = set(variables) - {"BASH_SOURCE"}
        return Scope(self.host, self.directory, arguments, script, variables, dict(self.assigned_at), exported)

    def _is_exported(self, name: str) -> bool:
        return name in self.exported or name in self.host.environment

    def is_set(self, name: str) -> bool:
        return name in self.variables or name in self.host.environment

    def items(self, name: str, line: Line) -> list[Value]:
        """The elements of a variable. A plain variable has one."""
        if name in ("@", "*"):
            return [Value()] if self.arguments is None else self.arguments
        if name.isdecimal():
            if self.arguments is None and int(name):
                return [Value()]
            return [self.script, *(self.arguments or ())][int(name) :][:1] or [Value("")]
        if name in self.variables and not _OF_ONE_SHELL.fullmatch(name):
            return self.variables[name]
        if variation := _variation_of(name, line):
            return [Value(varies=variation)]
        return [self._provided(name)]

    def _provided(self, name: str) -> Value:
        match name:
            case "?" | "PIPESTATUS":
                return self.status if name == "?" else Value().given(self.status)
            case "#":
                is_counted = self.arguments is not None and all(value.is_exact for value in self.arguments)
                return Value(str(len(self.arguments or ()))) if is_counted else Value().given(*self.arguments or ())
            case "-":
                return Value("hB")  # what matters is that the shell is not interactive
            case "PS1":
                return Value("")
            case "PWD":
                return self.directory
        return Value(self.host.environment.get(name, UNKNOWN), is_guess=True)

    def assign(self, name: str, values: list[Value], line: Line, *, is_certain: bool) -> None:
        if not is_certain and self.is_set(name):
            old = self.items(name, line)
            merged = one_of(*old, *values)
            values = [merged] if len(old) == len(values) == 1 else [replace(merged, text=UNKNOWN)]
        elif not is_certain:
            values = [replace(value, is_guess=True) for value in values]
        self.variables[name], self.assigned_at[name] = values, line
        if "allexport" in self.options:
            self.exported.add(name)

    def absolute(self, path: Value) -> Value:
        whole = path if path.text.startswith(("/", UNKNOWN)) else joined([self.directory, path], "/")
        return replace(whole, text=os.path.normpath(whole.text)) if whole.is_known else whole

    def find_on_path(self, name: str, line: Line) -> str | None:
        folders = joined(self.items("PATH", line)).text.split(os.pathsep)
        known = [self.absolute(Value(folder)).text for folder in folders if UNKNOWN not in folder]
        return self.host.which(name, os.pathsep.join(known))

    def problem_with_environment(self) -> Problem | None:
        """Why a program that starts now would not get the same variables in the next run."""
        for name, values in self.variables.items():
            if self._is_exported(name) and not _FREE_TO_DIFFER.fullmatch(name):
                value = joined(values, " ")
                if value.varies:
                    return value.varies
                if not name.endswith("PATH") and self.host.names_node_local_path(value.text):
                    return on_local_disk(self.assigned_at[name], "a node's own disk")
        return None
