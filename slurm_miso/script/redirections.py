"""Where a command's streams go."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from slurm_miso.script import syntax
from slurm_miso.script.expansion import Expander
from slurm_miso.script.problem import Problem
from slurm_miso.script.values import Value

_NO_FILE = re.compile(r"/dev/(null|stdout|stderr|tty)")


@dataclass
class Streams:
    truncated: list[Value] = field(default_factory=list)
    appended: list[Value] = field(default_factory=list)
    stdin: Value | None = None  # what the command reads, if that is redirected
    moved: set[str] = field(default_factory=set)  # the descriptors of output that are redirected
    discards: bool = False  # some output goes to /dev/null

    @property
    def files(self) -> list[Value]:
        return self.truncated + self.appended

    @property
    def is_a_log(self) -> bool:
        """Like Slurm's own log, it takes both streams and is appended to, so it may show the first lines twice."""
        return not self.truncated and self.moved == {"1", "2"}

    def may_be_written_again(self, *, afresh: bool) -> bool:
        """A run that begins `afresh` may also empty a file, since it will write all of it again."""
        return not self.files or self.is_a_log or (afresh and not self.appended)


def streams_of(redirects: Sequence[syntax.Redirect], expander: Expander) -> Streams:
    streams = Streams()
    for redirect in redirects:
        if redirect.operator.startswith("<") and redirect.operator != "<>":
            streams.stdin = _input(redirect, expander)
            continue
        streams.moved |= {"1", "2"} if redirect.operator.startswith("&") else {redirect.descriptor or "1"}
        if (logs := _logs_of_tee(redirect.target, expander)) is not None:
            streams.appended += logs
            continue
        target = expander.single(redirect.target)
        streams.discards |= target.text == "/dev/null"
        is_duplicate = redirect.operator.startswith(">&") and re.fullmatch(r"\d*-?", target.text)
        if not (is_duplicate or _NO_FILE.fullmatch(target.text)):
            (streams.appended if redirect.operator.endswith(">>") else streams.truncated).append(target)
    return streams


def _input(redirect: syntax.Redirect, expander: Expander) -> Value | None:
    target = expander.single(redirect.target)
    if redirect.operator == "<<<" or any(isinstance(part, syntax.ProcessSubstitution) for part in redirect.target):
        return target
    if target.text == "/dev/null":
        return None
    why = "reads a file, which may differ in the next run"
    return Value(varies=Problem(expander.line, why, 'read <<< "$(slurm-miso once -- cat FILE)" instead'))


def _logs_of_tee(target: syntax.Word, expander: Expander) -> list[Value] | None:
    """The files of `>(tee -a FILE)`."""
    match target:
        case (syntax.ProcessSubstitution(syntax.Block((syntax.Command() as command,))),):
            tee = written_by_tee(expander.fields(command.words))
            if tee and not tee.truncated and not streams_of(command.redirects, expander).files:
                return tee.appended
    return None


def written_by_tee(words: Sequence[Value]) -> Streams | None:
    """None unless the command only passes its input on."""
    if not words or not (words[0].name == "tee" or (words[0].name == "cat" and len(words) == 1)):
        return None
    files = [word for word in words[1:] if not word.text.startswith("-") and not _NO_FILE.fullmatch(word.text)]
    appends = any(re.fullmatch(r"-[ip]*a[ip]*|--append", word.text) for word in words[1:])
    return Streams(appended=files) if appends else Streams(truncated=files)
