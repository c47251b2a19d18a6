"""Rounded sizes. Arrays that are padded to them share compiled code."""

_LEADING_BITS = 3
_MIN_STEP = 16


def rounded_up(size: int) -> int:
    """Round the size up to three significant bits. Padding to it wastes at most a quarter."""
    step = max(1 << max(size.bit_length() - _LEADING_BITS, 0), _MIN_STEP)
    return max(-(-size // step), 1) * step


def power_of_two(size: int) -> int:
    """Return the smallest power of two that is at least ``size``."""
    return 1 << max(size - 1, 0).bit_length()
