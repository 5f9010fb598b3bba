"""Turns tree-sitter's tree of a shell script into `syntax`. A statement that it may have misread is `Unreadable`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from slurm_miso.script import syntax
from slurm_miso.script.syntax import Line, Redirect, Statement, Text, Word

_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_PLAIN_TEXT = ("word", "number", "regex", "extglob_pattern", "test_operator", "variable_name", "brace_expression")
_ESCAPE_OR_EXPANSION = re.compile(r"(\\.|\$\{\w+\}|\$[A-Za-z_]\w*|\$[\d$!?]|\$[({]|`)", re.DOTALL)
_NAME = re.compile(rb"[A-Za-z_]\w*|\d")
_MAX_MENDING_ROUNDS = 50
_BOTH_STREAMS = Redirect("2", ">&", (Text("1", is_quoted=False),))


class _Misread(Exception):
    pass


def parse(text: str, file: str) -> syntax.Block:
    try:
        source, root = _tree_of(text.encode(errors="replace"))
    except _Misread:
        return syntax.Block((syntax.Unreadable(Line(file, 0, "")),))
    reader = _Reader(source, file, text.split("\n"))
    if root.is_error:
        return syntax.Block((syntax.Unreadable(Line(file, 0, "")),))
    return reader.block(root.children)


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def _tree_of(source: bytes) -> tuple[bytes, Node]:
    """Rewrites what the grammar misreads, in a way that changes neither its meaning nor any line's number."""
    for _ in range(_MAX_MENDING_ROUNDS):
        root = _parser().parse(source).root_node
        insertions = [insertion for node in _descendants(root) for insertion in _mends(node, source)]
        if not insertions:
            return source, root
        for place, text in sorted(insertions, reverse=True):
            source = source[:place] + text + source[place:]
    raise _Misread


def _mends(node: Node, source: bytes) -> Iterator[tuple[int, bytes]]:
    # The grammar ends a word at the second `$` of `$a-$b/c`, so that variable gets braces.
    is_stray = (
        node.type == "$" and node.parent and node.parent.type not in ("simple_expansion", "special_variable_name")
    )
    if is_stray and (name := _NAME.match(source, node.end_byte)):
        yield name.start(), b"{"
        yield name.end(), b"}"
    # After `a | b | c`, it may take the next line for more arguments, so the command gets a semicolon.
    if node.type == "command" and not node.has_error and (end := _end_of_first_line(node.children, source)):
        yield end, b";"


def _end_of_first_line(nodes: Sequence[Node], source: bytes) -> int | None:
    """None if they are all on one line, which backslashes may continue."""
    for before, after in pairwise(node for node in nodes if node.type != "comment"):
        if b"\n" in source[before.end_byte : after.start_byte + 1].replace(b"\\\n", b""):
            return before.end_byte
    return None


def _descendants(root: Node) -> Iterator[Node]:
    pending = [root]
    while pending:
        node = pending.pop()
        yield node
        pending += reversed(node.children)


def _first_error(node: Node) -> Node:
    return next((it for it in _descendants(node) if it.is_error or it.is_missing), node)


def _text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _field(node: Node, name: str) -> Node:
    if not (child := node.child_by_field_name(name)):
        raise _Misread
    return child


def _literal(text: str, *, is_quoted: bool) -> Word:
    """The grammar leaves some expansions as plain text, as in a pattern or a here-document."""
    parts: Word = ()
    for index, piece in enumerate(_ESCAPE_OR_EXPANSION.split(text)):
        if index % 2 == 0:
            parts += (Text(piece, is_quoted),) if piece else ()
        elif piece in ("$(", "${", "`"):
            raise _Misread
        elif piece.startswith("$"):
            parts += (syntax.Parameter(piece[1:].strip("{}"), is_quoted),)
        elif piece != "\\\n":
            keeps_backslash = is_quoted and piece[1] not in '$`"\\'
            parts += (Text(piece if keeps_backslash else piece[1], is_quoted=True),)
    return parts


def _with_redirects(statement: Statement, redirects: tuple[Redirect, ...], line: Line) -> Statement:
    """The grammar hangs the redirection of `a && b > f` on the whole list, but it is b's."""
    match statement:
        case syntax.Command():
            return replace(statement, redirects=statement.redirects + redirects)
        case syntax.AndOr():
            return replace(statement, right=_with_redirects(statement.right, redirects, line))
        case syntax.Not():
            return syntax.Not(_with_redirects(statement.body, redirects, line))
        case syntax.Pipeline():
            *first, last = statement.members
            return replace(statement, members=(*first, _with_redirects(last, redirects, line)))
    return syntax.Redirected(line, statement, redirects)


def _piped(left: Statement, right: Statement, line: Line) -> Statement:
    """After a redirection, the grammar reads `a && b > f | c` as if the whole list were piped."""
    if isinstance(left, syntax.AndOr):
        return replace(left, right=_piped(left.right, right, line))
    if isinstance(right, syntax.AndOr):
        return replace(right, left=_piped(left, right.left, line))
    if isinstance(left, syntax.Not):
        return syntax.Not(_piped(left.body, right, line))
    first = left.members if isinstance(left, syntax.Pipeline) else (left,)
    rest = right.members if isinstance(right, syntax.Pipeline) else (right,)
    return syntax.Pipeline(line, first + rest)


class _Reader:
    def __init__(self, source: bytes, file: str, lines: Sequence[str]) -> None:
        self._source, self._file, self._lines = source, file, lines

    def line(self, node: Node) -> Line:
        row = min(node.start_point[0], len(self._lines) - 1)
        return Line(self._file, row + 1, self._lines[row].strip())

    def block(self, nodes: Iterable[Node]) -> syntax.Block:
        statements: list[Statement] = []
        last_row = -1
        for node in nodes:
            if node.type == "&" and statements:
                statements[-1] = syntax.Background(self.line(node), statements[-1])
            elif node.has_error:
                if statements and node.start_point[0] == last_row:
                    statements.pop()  # it may be only the beginning of its line
                statements.append(syntax.Unreadable(self.line(_first_error(node))))
            elif node.is_named and node.type != "comment":
                statements.append(self._statement_or_unreadable(node))
                last_row = node.end_point[0]
        return syntax.Block(tuple(statements))

    def _statement_or_unreadable(self, node: Node) -> Statement:
        try:
            return self._statement(node)
        except (_Misread, RecursionError):
            return syntax.Unreadable(self.line(node))

    def _statement(self, node: Node) -> Statement:
        line = self.line(node)
        children = [child for child in node.children if child.type != "comment"]
        match node.type:
            case "command" | "declaration_command" | "unset_command" | "variable_assignments":
                return self._command(line, children)
            case "variable_assignment":
                return self._command(line, [node])
            case "redirected_statement":
                return self._redirected(line, children)
            case "pipeline":
                return self._pipeline(line, children)
            case "list":
                left, operator, right = children
                return syntax.AndOr(self._statement(left), operator.type == "&&", self._statement(right))
            case "negated_command":
                return syntax.Not(self._statement(children[-1]))
            case "test_command" | "compound_statement" if children[0].type == "((":
                return syntax.Test(line, (self._arithmetic(children[1:-1]),))
            case "test_command":
                return syntax.Test(line, self._words(list(self._operands(children[1:-1]))))
            case "compound_statement" | "do_group" | "else_clause":
                return self.block(children)
            case "subshell":
                return syntax.Subshell(self.block(children))
            case "if_statement":
                return self._if(children)
            case "case_statement":
                branches = tuple(self._branch(child) for child in children if child.type == "case_item")
                return syntax.Case(line, self._word(_field(node, "value")), branches)
            case "for_statement" if children[0].type == "for":
                items = self._words(node.children_by_field_name("value")) or ((syntax.Parameter("@", True),),)
                return syntax.For(line, _text(_field(node, "variable")), items, self._statement(children[-1]))
            case "c_style_for_statement":
                header = syntax.Test(line, (self._arithmetic(children[2:-1]),))
                return syntax.Loop(header, self._statement(children[-1]))
            case "while_statement":
                return syntax.Loop(self.block(children[:-1]), self._statement(children[-1]))
            case "function_definition":
                body = self._statement(_field(node, "body"))
                if node.child_by_field_name("redirect"):
                    body = syntax.Unreadable(line)
                return syntax.Function(_text(_field(node, "name")), body)
        raise _Misread

    def _if(self, children: Sequence[Node]) -> syntax.If:
        then = [child.type for child in children].index("then")
        clauses = [child for child in children if child.type in ("elif_clause", "else_clause")]
        body = self.block(child for child in children[then:] if child not in clauses)
        otherwise: Statement = syntax.Block(())
        for clause in reversed(clauses):
            if clause.type == "else_clause":
                otherwise = self._statement(clause)
            else:
                otherwise = replace(self._if(clause.children), otherwise=otherwise)
        return syntax.If(self.block(children[:then]), body, otherwise)

    def _branch(self, node: Node) -> tuple[tuple[Word, ...], Statement]:
        if node.child_by_field_name("fallthrough"):
            raise _Misread
        patterns = node.children_by_field_name("value")
        return self._words(patterns), self.block(child for child in node.children if child not in patterns)

    def _pipeline(self, line: Line, children: Sequence[Node]) -> Statement:
        result = self._statement(children[0])
        for operator, member in zip(children[1::2], children[2::2], strict=True):
            if operator.type == "|&":
                result = _with_redirects(result, (_BOTH_STREAMS,), line)
            result = _piped(result, self._statement(member), line)
        return result

    def _redirected(self, line: Line, children: Sequence[Node]) -> Statement:
        self._require_one_line(children)
        bodies = [child for child in children if child.type not in _REDIRECTS]
        body = self._statement(bodies[0]) if bodies else syntax.Command(line, ())
        for child in children[len(bodies) :]:
            redirects, arguments = self._redirects(child)
            if arguments and isinstance(body, syntax.Command):
                body = replace(body, words=body.words + arguments)
            elif arguments:
                raise _Misread
            body = _with_redirects(body, redirects, line)
        return body

    def _redirects(self, node: Node) -> tuple[tuple[Redirect, ...], tuple[Word, ...]]:
        """Also returns the command's arguments that follow, which the grammar takes for part of the redirection."""
        if node.type == "heredoc_redirect":
            return self._here_document(node), ()
        self._require_one_line(node.children)
        descriptor = "".join(_text(child) for child in node.children if child.type == "file_descriptor")
        operator = next(child.type for child in node.children if not child.is_named)
        words = self._words([child for child in node.named_children if child.type != "file_descriptor"])
        return (Redirect(descriptor, operator, words[0] if words else ()),), words[1:]

    def _here_document(self, node: Node) -> tuple[Redirect, ...]:
        others: tuple[Redirect, ...] = ()
        is_verbatim = False
        content: Word = ()
        for child in node.named_children:
            if child.type == "heredoc_start":
                is_verbatim = bool(re.search(r"['\"\\]", _text(child)))
            elif child.type == "heredoc_body":
                content = (Text(_text(child), True),) if is_verbatim else self._quoted(child, margin=0)
            elif child.type == "file_redirect":
                others += self._redirects(child)[0]
            elif child.type != "heredoc_end":
                raise _Misread
        return (Redirect("", "<<<", content), *others)

    def _command(self, line: Line, children: Sequence[Node]) -> syntax.Command:
        self._require_one_line(children)
        assignments = tuple(self._assignment(child) for child in children if child.type == "variable_assignment")
        words = self._words([child for child in children if child.type not in (*_REDIRECTS, "variable_assignment")])
        redirects: tuple[Redirect, ...] = ()
        for child in children:
            if child.type in _REDIRECTS:
                found, arguments = self._redirects(child)
                redirects, words = redirects + found, words + arguments
        return syntax.Command(line, words, assignments, redirects)

    def _require_one_line(self, nodes: Sequence[Node]) -> None:
        if _end_of_first_line(nodes, self._source):
            raise _Misread

    def _assignment(self, node: Node) -> syntax.Assignment:
        name, value = _field(node, "name"), node.child_by_field_name("value")
        index: Word = ()
        if name.type == "subscript":
            name, index = _field(name, "name"), self._word(_field(name, "index"))
        is_partial = bool(index) or node.children[1].type == "+="
        if value and value.type == "array":
            items = self._words([child for child in value.named_children if child.type != "comment"])
            return syntax.Assignment(_text(name), items, is_array=True, is_partial=is_partial)
        return syntax.Assignment(_text(name), (self._word(value) if value else (),), is_partial=is_partial, index=index)

    def _operands(self, nodes: Iterable[Node]) -> Iterator[Node]:
        for node in nodes:
            if node.type in ("unary_expression", "binary_expression", "parenthesized_expression"):
                yield from self._operands(node.children)
            else:
                yield node

    def _words(self, nodes: Sequence[Node]) -> tuple[Word, ...]:
        words: list[Word] = []
        for index, node in enumerate(nodes):
            if index and self._source[nodes[index - 1].end_byte : node.start_byte] in (b"", b"\\\n"):
                words[-1] += self._word(node)
            else:
                words.append(self._word(node))
        return tuple(words)

    def _word(self, node: Node, *, is_quoted: bool = False) -> Word:
        if not node.is_named or node.type in _PLAIN_TEXT:
            return _literal(_text(node), is_quoted=is_quoted)
        match node.type:
            case "command_name" | "concatenation":
                return tuple(part for child in node.children for part in self._word(child, is_quoted=is_quoted))
            case "raw_string":
                return (Text(_text(node)[1:-1], is_quoted=True),)
            case "ansi_c_string":
                return (Text(_text(node)[2:-1], is_quoted=True),)
            case "string":
                return self._quoted(node, margin=1) or (Text("", is_quoted=True),)
            case "simple_expansion":
                name = _text(node.children[-1])
                if name[0].isdecimal():  # $10 is $1 and a zero
                    return syntax.Parameter(name[0], is_quoted), *_literal(name[1:], is_quoted=is_quoted)
                return (syntax.Parameter(name, is_quoted),)
            case "expansion":
                return (self._expansion(node.children[1:-1], is_quoted),)
            case "command_substitution":
                return (syntax.Substitution(self._substituted(node), is_quoted),)
            case "process_substitution":
                return (syntax.ProcessSubstitution(self.block(node.children)),)
            case "arithmetic_expansion":
                return self._arithmetic(node.children[1:-1])
        raise _Misread

    def _substituted(self, node: Node) -> Statement:
        if redirect := node.child_by_field_name("redirect"):  # $(< file)
            return syntax.Command(self.line(node), ((Text("cat", False),),), redirects=self._redirects(redirect)[0])
        if _text(node).lstrip().startswith("`") and "\\" in _text(node):  # backslashes have other rules there
            raise _Misread
        return self.block(node.children)

    def _quoted(self, node: Node, margin: int) -> Word:
        """The text between the expansions is taken from the source, because the grammar drops some of its spaces."""
        parts: Word = ()
        start = node.start_byte + margin
        for child in node.named_children:
            if child.type not in ("string_content", "heredoc_content"):
                end = self._start_of(child)
                parts += _literal(self._source[start:end].decode(errors="replace"), is_quoted=True)
                parts += self._word(child, is_quoted=True)
                start = child.end_byte
        return parts + _literal(self._source[start : node.end_byte - margin].decode(errors="replace"), is_quoted=True)

    def _start_of(self, node: Node) -> int:
        text = self._source[node.start_byte : node.end_byte]
        return node.end_byte - len(text.lstrip())

    def _expansion(self, nodes: Sequence[Node], is_quoted: bool) -> syntax.Parameter:
        prefix = ""
        if len(nodes) > 1 and nodes[0].type in ("#", "!"):
            prefix, nodes = nodes[0].type, nodes[1:]
        if not nodes:
            raise _Misread
        name, *rest = nodes
        index = None
        if name.type == "subscript":
            name, index = _field(name, "name"), self._subscript(_field(name, "index"))
        operator = _text(rest[0]) if rest else ""
        operand = tuple(part for child in rest[1:] for part in self._word(child, is_quoted=is_quoted))
        return syntax.Parameter(_text(name), is_quoted, prefix, index, operator, operand)

    def _subscript(self, node: Node) -> Word:
        return self._arithmetic([node]) if node.type.endswith("_expression") else self._word(node)

    def _arithmetic(self, nodes: Sequence[Node]) -> Word:
        expansions: Word = ()
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if node.type in ("simple_expansion", "expansion", "command_substitution", "string"):
                expansions += self._word(node, is_quoted=True)
            else:
                pending += node.children
        return (syntax.Arithmetic(" ".join(map(_text, nodes)), expansions),)
