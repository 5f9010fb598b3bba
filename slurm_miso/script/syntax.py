"""The parts of a shell script that the test understands."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Line:
    file: str  # as a message names it
    number: int  # 0 for the file as a whole
    text: str

    @property
    def place(self) -> str:
        return f"line {self.number} of {self.file}" if self.number else self.file

    @property
    def printable(self) -> str:
        return "".join(character if character.isprintable() else " " for character in self.text[:300])


@dataclass(frozen=True)
class Text:
    text: str
    is_quoted: bool


@dataclass(frozen=True)
class Parameter:
    """`$name`, or `${prefix name[index] operator operand}`."""

    name: str
    is_quoted: bool
    prefix: str = ""
    index: "Word | None" = None
    operator: str = ""
    operand: "Word" = ()


@dataclass(frozen=True)
class Substitution:
    body: "Statement"
    is_quoted: bool


@dataclass(frozen=True)
class Arithmetic:
    expression: str
    expansions: "Word"  # those within the expression


@dataclass(frozen=True)
class ProcessSubstitution:
    body: "Statement"


Part = Text | Parameter | Substitution | Arithmetic | ProcessSubstitution
Word = tuple[Part, ...]


@dataclass(frozen=True)
class Assignment:
    name: str
    values: tuple[Word, ...]
    is_array: bool = False
    is_partial: bool = False  # `name+=value`, or `name[index]=value`
    index: Word = ()


@dataclass(frozen=True)
class Redirect:
    descriptor: str
    operator: str  # a here-document counts as "<<<"
    target: Word


@dataclass(frozen=True)
class Command:
    line: Line
    words: tuple[Word, ...]
    assignments: tuple[Assignment, ...] = ()  # those before the command's name, or those that `export` is given
    redirects: tuple[Redirect, ...] = ()


@dataclass(frozen=True)
class Test:
    """`[ ... ]`, `[[ ... ]]` or `(( ... ))`."""

    line: Line
    words: tuple[Word, ...]


@dataclass(frozen=True)
class Block:
    statements: "tuple[Statement, ...]"


@dataclass(frozen=True)
class Subshell:
    body: "Statement"


@dataclass(frozen=True)
class Redirected:
    """A compound command with redirections."""

    line: Line
    body: "Statement"
    redirects: tuple[Redirect, ...]


@dataclass(frozen=True)
class Pipeline:
    line: Line
    members: "tuple[Statement, ...]"


@dataclass(frozen=True)
class AndOr:
    left: "Statement"
    is_and: bool
    right: "Statement"


@dataclass(frozen=True)
class Not:
    body: "Statement"


@dataclass(frozen=True)
class Background:
    line: Line
    body: "Statement"


@dataclass(frozen=True)
class If:
    condition: "Statement"
    then: "Statement"
    otherwise: "Statement"


@dataclass(frozen=True)
class Case:
    line: Line
    subject: Word
    branches: "tuple[tuple[tuple[Word, ...], Statement], ...]"  # the patterns of each, and its body


@dataclass(frozen=True)
class For:
    line: Line
    name: str
    items: tuple[Word, ...]
    body: "Statement"


@dataclass(frozen=True)
class Loop:
    """`while`, `until`, or `for ((...))`."""

    condition: "Statement"
    body: "Statement"


@dataclass(frozen=True)
class Function:
    name: str
    body: "Statement"


@dataclass(frozen=True)
class Unreadable:
    line: Line


Statement = (
    Command
    | Test
    | Block
    | Subshell
    | Redirected
    | Pipeline
    | AndOr
    | Not
    | Background
    | If
    | Case
    | For
    | Loop
    | Function
    | Unreadable
)
