"""Reads the command lines of programs that start another: `env`, `srun`, a shell, and `slurm-miso` itself."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from slurm_miso.job import SAVED_EXIT
from slurm_miso.script.harmless import is_python
from slurm_miso.script.values import Value

SHELLS = ("sh", "bash", "dash")
_SRUN_FLAGS = (
    "unbuffered|label|exact|exclusive|overlap|quiet|verbose|kill-on-bad-exit|no-kill|preserve-env|pty|whole|nice"
    "|oversubscribe|propagate|no-container-\\w+(-home)?|container-(writable|mount-home|remap-root|readonly|entrypoint)"
)
# For each launcher, the options whose value is the next word.
_TAKES_A_VALUE = {
    "exec": "-a",
    "command": "",
    "builtin": "",
    "time": "-f|--format",
    "nohup": "",
    "env": "-u|--unset",
    "nice": "-n",
    "ionice": "-[cn]",
    "stdbuf": "-[ioe]",
    "numactl": "-[CNmi]",
    "srun": f"-[AbBcCdDeGiJLmMnNopqrStTwx]|--(?!({_SRUN_FLAGS})$)[\\w-]+",
    "uv run": "--(with|python|project|extra|group)",
    "poetry run": "",
    "pixi run": "-e|--environment",
}
_SHORT_NAMES = {"-n": "--ntasks", "-o": "--output", "-e": "--error", "-i": "--input"}
_RUN_TAKES_A_VALUE = "--(stage|signal|saved-exit|saved-file|progress|total|preset|continue|save-every)"


@dataclass
class Launch:
    """A command without the launchers before it."""

    words: list[Value]
    launchers: list[str] = field(default_factory=list)
    own_words: list[Value] = field(default_factory=list)  # the launchers' options
    variables: dict[str, Value] = field(default_factory=dict)  # those that `env` sets
    srun_options: dict[str, Value] = field(default_factory=dict)


def _options(words: Sequence[Value], takes_a_value: str) -> tuple[dict[str, Value], list[Value]]:
    """The options at the start of `words`, and the words after them."""
    options, rest = {}, list(words)
    while rest and rest[0].text.startswith("-"):
        word = rest.pop(0)
        if word.text == "--":
            break
        if re.fullmatch(takes_a_value, word.text) and rest:
            options[word.text] = rest.pop(0)
        elif word.text.startswith("--"):
            name, _, value = word.text.partition("=")
            options[name] = replace(word, text=value)
        else:
            options[word.text[:2]] = replace(word, text=word.text[2:])
    return options, rest


def without_launchers(words: Sequence[Value]) -> Launch:
    launch = Launch(list(words))
    while len(launch.words) > 1:
        name = launch.words[0].name
        if f"{name} {launch.words[1].text}" in _TAKES_A_VALUE:
            name += f" {launch.words[1].text}"
        if name not in _TAKES_A_VALUE:
            break
        options, rest = _options(launch.words[len(name.split()) :], _TAKES_A_VALUE[name])
        while name == "env" and rest and (assignment := re.fullmatch(r"(\w+)=(.*)", rest[0].text, re.DOTALL)):
            launch.variables[assignment[1]] = replace(rest.pop(0), text=assignment[2])
        if not rest or _does_more_than_launch(name, options):
            break
        launch.words = rest
        launch.launchers.append(name)
        launch.own_words += options.values()
        if name == "srun":
            launch.srun_options |= {_SHORT_NAMES.get(option, option): value for option, value in options.items()}
    return launch


def _does_more_than_launch(name: str, options: dict[str, Value]) -> bool:
    others = {
        "command": ("-v", "-V"),
        "time": ("-o", "--output"),
        "env": ("-C", "--chdir", "-S", "--split-string"),
        "srun": ("--multi-prog", "--prolog", "--epilog", "--task-prolog", "--task-epilog"),
    }
    return any(option in options for option in others.get(name, ()))


@dataclass(frozen=True)
class ShellStart:
    text: Value | None  # that of -c
    operands: list[Value]  # $0, which is the script unless there is -c, and then its arguments
    settings: list[str]  # as `set` would take them
    is_login: bool


def shell_start(arguments: Sequence[Value]) -> ShellStart:
    """Reads what follows the name of a shell."""
    rest, letters, settings = list(arguments), "", []
    while rest and re.fullmatch(r"[-+][\w-]*", rest[0].text):
        option = rest.pop(0).text
        if option in ("-", "--"):
            break
        if option.startswith("--"):
            letters += "l" if option == "--login" else ""
            continue
        letters += option
        settings.append(option)
        if option.endswith(("o", "O")) and rest:
            settings.append(rest.pop(0).text)
    text = rest.pop(0) if "c" in letters and rest else None
    return ShellStart(text, rest, settings, is_login="l" in letters)


@dataclass(frozen=True)
class WrapperLine:
    """`slurm-miso run ...` or `slurm-miso once ...`."""

    is_once: bool
    options: dict[str, Value]
    program: list[Value]

    @property
    def stage(self) -> Value:
        return self.options.get("--stage", Value(""))

    @property
    def saved_exit(self) -> int:
        typed = self.options.get("--saved-exit", Value("")).text
        return int(typed) if typed.isdecimal() else SAVED_EXIT


def wrapper_line(words: Sequence[Value]) -> WrapperLine | None:
    rest = list(words[1:])
    if is_python(words[0]) or not words[0].is_known:
        options, after = _options(rest, "-[mXW]")
        if options.get("-m", Value()).text == "slurm_miso":
            rest = after
        elif words[0].name != "slurm-miso":
            return None
    elif words[0].name != "slurm-miso":
        return None
    if not rest or rest[0].text not in ("run", "once"):
        return None
    options, program = _options(rest[1:], _RUN_TAKES_A_VALUE)
    return WrapperLine(rest[0].text == "once", options, program)
