"""What a compiled program exchanges between devices, read from its HLO."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) \(.*?^}", re.MULTILINE | re.DOTALL)
_COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast)(?:-done)?\("
)
_TRIPS = re.compile(r'"known_trip_count":{"n":"(\d+)"')
_ARRAY = re.compile(r"\b(?:pred|(?:bf|[fsuc])(\d+))\[([\d,]*)\]")


class Collective(NamedTuple):
    kind: str
    bytes: int  # in its result, on one device
    depth: int  # how many loops of unknown length it is inside
    repeats: int  # by those of known length


def collectives(hlo: str) -> list[Collective]:
    """Every exchange in the text of a compiled program, once for each place from which it is reached."""
    found = list(_COMPUTATION.finditer(hlo))
    bodies = {match[2]: match[0].splitlines()[1:] for match in found}

    def walk(name: str, depth: int, repeats: int) -> Iterator[Collective]:
        for line in bodies[name]:
            if match := _COLLECTIVE.search(line):
                yield Collective(match[2], sum(map(_bytes, _ARRAY.findall(match[1]))), depth, repeats)
            for called in re.findall(r"%([\w.-]+)", line.partition(" = ")[2]):
                if called in bodies:
                    trips = _TRIPS.search(line)
                    deeper = " while(" in line and not trips
                    yield from walk(called, depth + deeper, repeats * int(trips[1] if trips else 1))

    return list(walk(next(match[2] for match in found if match[1]), 0, 1))


def bytes_by_depth(hlo: str) -> list[int]:
    """What a device receives outside all loops, in one trip of the outermost, and so on. Every branch is counted."""
    found = collectives(hlo)
    depths = range(1 + max((exchange.depth for exchange in found), default=0))
    return [sum(e.bytes * e.repeats for e in found if e.depth == depth) for depth in depths]


def shapes(hlo: str) -> set[tuple[int, ...]]:
    """The shapes of all the arrays that one device holds."""
    return {_shape(shape) for _, shape in _ARRAY.findall(hlo)}


def _shape(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in text.split(",") if size)


def _bytes(array: tuple[str, str]) -> int:
    bits, shape = array
    return int(bits or 8) // 8 * math.prod(_shape(shape))
