"""The one kind of error that is shown to people as a message."""

from collections.abc import Iterable


class MisoError(Exception):
    """A problem that a user or an operator can fix. The text names the thing, the problem and the next step."""

    exit_status = 1


def unknown_choice(kind: str, typed: str, choices: Iterable[str]) -> MisoError:
    import difflib  # only on this path: the hooks import this module

    valid = list(choices)
    nearest = difflib.get_close_matches(typed.lower(), valid, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return MisoError(f"unknown {kind} {typed!r}.{hint} The choices are: {', '.join(valid)}.")
