"""Works out the values of words, as the shell expands them."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from slurm_miso.script import syntax
from slurm_miso.script.problem import EXPORTED, VOUCH, Problem
from slurm_miso.script.scope import Scope
from slurm_miso.script.syntax import Line, Parameter, Statement, Text, Word
from slurm_miso.script.values import UNKNOWN, Value, joined, one_of

_NAME = re.compile(r"(?<![\w#])[A-Za-z_]\w*")
_ASSIGNED = re.compile(r"([A-Za-z_]\w*)\s*(?:\[[^]]*\])?\s*(?:\+\+|--|(?:[-+*/%&|^]|<<|>>)?=(?!=))|(?:\+\+|--)\s*(\w+)")
_BRACES = re.compile(r"\{[^{}]*(,|\.\.)[^{}]*\}")
_PATTERN = re.compile(r"[*?]|^[^=]*\[.+\]")  # `layers=[1,2]` is a pattern too, but no file has such a name


@dataclass(frozen=True)
class Expander:
    scope: Scope
    line: Line
    capture: Callable[[Statement], Value]  # judges the commands of `$(...)`, and returns what they print
    assign: Callable[[str, list[Value]], None]
    files_are_fixed: bool = False

    def fields(self, words: Iterable[Word]) -> list[Value]:
        """The arguments that the words become."""
        return [field for word in words for field in self._fields(word)]

    def single(self, word: Word) -> Value:
        """The value of a word that is neither split nor matched against files, as in an assignment."""
        return joined(joined(self._pieces(part), " ") for part in self._with_home(word))

    def _fields(self, word: Word) -> list[Value]:
        fields: list[list[Value]] = [[]]
        unquoted = ""
        for part in self._with_home(word):
            pieces = self._pieces(part)
            if isinstance(part, Text | Parameter | syntax.Substitution) and not part.is_quoted:
                unquoted += "".join(piece.text for piece in pieces)
                if not isinstance(part, Text):
                    pieces = [replace(piece, text=text) for piece in pieces for text in re.split(r"\s+", piece.text)]
            for index, piece in enumerate(pieces):
                if index:
                    fields.append([])
                if piece.text or piece.varies or _is_quoted(part):
                    fields[-1].append(piece)
        values = [joined(field) for field in fields if field]
        if _PATTERN.search(unquoted):
            if self.files_are_fixed:
                return self._fixed_matches(values)
            return [Value(varies=self._pattern_problem()).given(*values)]
        if _BRACES.search("".join(part.text for part in word if isinstance(part, Text) and not part.is_quoted)):
            return [replace(value, text=_BRACES.sub(UNKNOWN, value.text)) for value in values]
        return values

    def _pattern_problem(self) -> Problem:
        why = "has a pattern of file names, which may match other files in the next run"
        return Problem(self.line, why, f"write $(slurm-miso once -- sh -c 'echo PATTERN'), {EXPORTED}")

    def _fixed_matches(self, patterns: list[Value]) -> list[Value]:
        """Lists a folder of start-up files, as in `for rc in ~/.bashrc.d/*`."""
        path = self.scope.absolute(patterns[0])
        folder, _, pattern = patterns[0].text.rpartition("/")
        if len(patterns) > 1 or not path.is_known or not folder.startswith("/") or _PATTERN.search(folder):
            return [Value().given(*patterns)]
        names = self.scope.host.names_matching(folder, pattern) or [pattern]
        return [Value(f"{folder}/{name}", is_guess=True).given(path) for name in names]

    def _with_home(self, word: Word) -> Word:
        first = word[0] if word else None
        if isinstance(first, Text) and not first.is_quoted and re.match(r"~(/|$)", first.text):
            return Parameter("HOME", is_quoted=True), Text(first.text[1:], is_quoted=False), *word[1:]
        return word

    def _pieces(self, part: syntax.Part) -> list[Value]:
        """One value, or one for each element of an array."""
        match part:
            case Text():
                return [Value(part.text)]
            case Parameter():
                return self._parameter(part)
            case syntax.Substitution():
                return [self.capture(part.body)]
            case syntax.ProcessSubstitution():
                return [Value().given(self.capture(part.body))]
            case syntax.Arithmetic():
                return [self.arithmetic(part.expression).given(self.single(part.expansions))]

    def arithmetic(self, expression: str) -> Value:
        if expression.isdecimal():
            return Value(expression)
        inputs = [value for name in _NAME.findall(expression) for value in self.scope.items(name, self.line)]
        result = Value().given(*inputs)
        for before, after in _ASSIGNED.findall(expression):
            self.assign(before or after, [result])
        return result

    def _parameter(self, part: Parameter) -> list[Value]:
        items = self.scope.items(part.name, self.line)
        index = self.single(part.index or ())
        is_whole = part.name in ("@", "*") or index.text in ("@", "*")
        if not is_whole:
            items = [self._element(items, index.given(self.arithmetic(index.text)) if part.index else Value("0"))]
        if part.prefix == "!" and not is_whole:
            return [Value(varies=Problem(self.line, "uses a variable whose name is computed", VOUCH))]
        if part.prefix:
            return [Value().given(*items)]
        if part.operator:
            return [self._operated(part, joined(items, " "))]
        if part.is_quoted and "*" in (part.name, index.text):
            return [joined(items, " ")]
        return items

    def _element(self, items: list[Value], index: Value) -> Value:
        if index.is_exact and index.text.isdecimal() and all(item.is_known for item in items):
            return items[int(index.text)] if int(index.text) < len(items) else Value("")
        if index.text == "0" and len(items) == 1:
            return items[0].given(index)
        return replace(one_of(*items), is_guess=True).given(index)

    def _operated(self, part: Parameter, value: Value) -> Value:
        operand = self.single(part.operand)
        if part.operator in (":?", "?"):
            return value
        if part.operator == ":":
            return Value().given(value, operand, self.arithmetic(operand.text))
        if part.operator not in (":-", "-", ":=", "="):
            return Value().given(value, operand)
        if value.is_exact and (value.text or part.operator.startswith(":")):
            result = value if value.text else operand
        elif self.scope.is_set(part.name) and value.text:
            result = replace(value, is_guess=True)
            if not value.is_known or part.name in self.scope.variables:  # otherwise it came with the job
                result = result.given(operand)
        else:
            result = replace(operand, is_guess=True).given(value)
        if part.operator.endswith("="):
            self.assign(part.name, [result])
        return result


def _is_quoted(part: syntax.Part) -> bool:
    return not isinstance(part, Text | Parameter | syntax.Substitution) or part.is_quoted
