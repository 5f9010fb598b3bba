"""Compares logs line by line, leaving out only the values that also differ between two undisturbed runs."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_VALUE = re.compile(r"(-?[\w.]*\d[\w.]*(?:(?<=e)[-+]\d+)?)")
_VARIES = "<varies>"


@dataclass(frozen=True)
class LineDifferences:
    lost: list[str]
    added: list[str]
    reordered: bool
    varying: list[str]  # lines that are not reproducible, with the values that vary left out


def compare_lines(undisturbed: Sequence[str], interrupted: Sequence[str], repeated: Sequence[str]) -> LineDifferences:
    """`repeated` is from a second undisturbed run."""
    mask = _varying_values(undisturbed, repeated)
    expected, actual, again = (list(map(mask, lines)) for lines in (undisturbed, interrupted, repeated))
    unstable, unstable_again = Counter(expected) - Counter(again), Counter(again) - Counter(expected)
    lost = Counter(expected) - unstable - Counter(actual)
    added = list((Counter(actual) - Counter(expected)).elements())
    # A line that is different in every run is still expected to be there.
    allowance = max(unstable.total(), unstable_again.total())
    missing = (Counter(expected) - Counter(actual) - lost).total() - len(added) if len(again) == len(expected) else 0
    return LineDifferences(
        lost=[*lost.elements(), *list(unstable.elements())[: max(0, missing)]],
        added=added[allowance:],
        reordered=expected == again and expected != actual and Counter(expected) == Counter(actual),
        varying=list(dict.fromkeys([*(line for line in expected if _VARIES in line), *unstable, *unstable_again])),
    )


def _varying_values(first: Sequence[str], second: Sequence[str]) -> Callable[[str], str]:
    """Lines with the same words around their values have one shape. A value that varies in one is masked in all."""
    by_shape: defaultdict[tuple[str, ...], tuple[list[list[str]], list[list[str]]]] = defaultdict(lambda: ([], []))
    for side, lines in enumerate((first, second)):
        for line in lines:
            parts = _VALUE.split(line)
            by_shape[tuple(parts[::2])][side].append(parts)
    varying = {
        shape: {at for one, other in zip(*sides, strict=False) for at in range(1, len(one), 2) if one[at] != other[at]}
        for shape, sides in by_shape.items()
    }

    def mask(line: str) -> str:
        parts = _VALUE.split(line)
        positions = varying.get(tuple(parts[::2]), ())
        return "".join(_VARIES if at in positions else part for at, part in enumerate(parts))

    return mask
