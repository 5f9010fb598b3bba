"""What a login adds to an export that is made over ssh, or copied from a terminal."""

import re
from collections.abc import Sequence

_CONTROL = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[()][0-9A-Z]|[=>])")
_PROMPT = r"(?:\(\S+\) )?(?:\[?[\w.-]+@[^|\n]{1,200}?|[\w.-]+|)[$#>%](?: |$)"
_CHATTER = re.compile(
    rf"{_PROMPT}|(?:Shared c|C)onnection to \S+ closed|logout$|exit$|Script done|sacct: |Killed by signal"
)
_FAILURE = re.compile(
    r"sacct: (?:error|fatal)|sacct: (?:command )?not found|command not found: sacct|Permission denied \(|^ssh: "
    r"|client_loop: |closed by remote host|Timeout, server"
)
_ROW = re.compile(r"\d+(?:_\d+|\.\w+)?\|.*\|")


def without_controls(line: str) -> str:
    """Removes colours, window titles and the like."""
    return _CONTROL.sub("", line) if "\x1b" in line else line


def is_chatter(line: str) -> bool:
    """Whether the line is a prompt, or a remark of ssh or sacct."""
    return bool(_CHATTER.match(line[:1000])) or reports_failure(line)


def reports_failure(line: str) -> bool:
    return bool(_FAILURE.search(line[:1000]))


def why_no_export(head: Sequence[str]) -> str:
    """For a file in which no header was found. Empty if the cause is not a known one."""
    start = "".join(head)
    if "\x1f\ufffd\x08" in start:
        return "has text before its gzipped data, such as a login banner. Run gzip on your own side of ssh"
    if start.startswith("\ufffd\ufffd") and "\0" in start:
        return "is not UTF-8 text but UTF-16, which PowerShell's > writes. Save it as UTF-8, or copy the file with scp"
    if failure := next(filter(reports_failure, head), ""):
        return f"holds an error message and no export: {failure.strip()[:200]!r}"
    if any(map(_ROW.match, head)):
        return "has rows, but no header with sacct's own names, such as JobID. Export without --noheader"
    return ""
