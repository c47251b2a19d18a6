"""What a compiled program exchanges between devices, read from its HLO."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) \(.*?^}", re.MULTILINE | re.DOTALL)
_COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast)(?:-done)?\("
)
_ARRAY = re.compile(r"\b(?:pred|(?:bf|[fsuc])(\d+))\[([\d,]*)\]")


class Collective(NamedTuple):
    kind: str
    bytes: int  # in its result, on one device
    depth: int  # how many loops it is inside


def collectives(hlo: str) -> list[Collective]:
    """Every exchange in the text of a compiled program, once for each place from which it is reached."""
    found = list(_COMPUTATION.finditer(hlo))
    bodies = {match[2]: match[0].splitlines()[1:] for match in found}

    def walk(name: str, depth: int) -> Iterator[Collective]:
        for line in bodies[name]:
            if match := _COLLECTIVE.search(line):
                yield Collective(match[2], sum(map(_bytes, _ARRAY.findall(match[1]))), depth)
            for called in re.findall(r"%([\w.-]+)", line.partition(" = ")[2]):
                if called in bodies:
                    yield from walk(called, depth + (" while(" in line))

    return list(walk(next(match[2] for match in found if match[1]), 0))


def shapes(hlo: str) -> set[tuple[int, ...]]:
    """The shapes of all the arrays that one device holds."""
    return {_shape(shape) for _, shape in _ARRAY.findall(hlo)}


def _shape(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in text.split(",") if size)


def _bytes(array: tuple[str, str]) -> int:
    bits, shape = array
    return int(bits or 8) // 8 * math.prod(_shape(shape))
