"""Rounded sizes. Arrays that are padded to them share compiled code."""

_LEADING_BITS = 3
_MIN_UNIT = 16


def rounded_up(size: int) -> int:
    """The size with only its three leading bits, rounded up. Padding to it wastes at most a quarter."""
    unit = max(1 << max(size.bit_length() - _LEADING_BITS, 0), _MIN_UNIT)
    return max(-(-size // unit), 1) * unit


def power_of_two(size: int) -> int:
    """The least one that is at least ``size``."""
    return 1 << max(size - 1, 0).bit_length()
