"""Slurm's lists of node names, such as `gpu[01-03,7],login`."""

import re
from functools import lru_cache
from itertools import product

MAX_NAMES = 100_000
_NAME = re.compile(r"(?:[\w.-]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+")


@lru_cache(maxsize=1024)
def expand(hostlist: str) -> tuple[str, ...]:
    """Raises ValueError for a list that is malformed or too long."""
    if _NAME.sub("", hostlist).strip(", "):
        raise ValueError(f"{hostlist!r} is not a list of nodes such as 'gpu[01-04]'")
    names: list[str] = []
    for pattern in _NAME.findall(hostlist):
        parts = re.split(r"[\[\]]", pattern)
        choices = [_numbers(part) if position % 2 else [part] for position, part in enumerate(parts)]
        for pieces in product(*choices):
            names.append("".join(pieces))
            if len(names) > MAX_NAMES:
                raise ValueError(f"{hostlist!r} names more than {MAX_NAMES:,} nodes")
    return tuple(names)


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        if not 0 <= int(last or first) - int(first) < MAX_NAMES - len(numbers):
            raise ValueError(f"the range {span} runs backwards or names more than {MAX_NAMES:,} nodes")
        numbers += (str(number).zfill(len(first)) for number in range(int(first), int(last or first) + 1))
    return numbers
