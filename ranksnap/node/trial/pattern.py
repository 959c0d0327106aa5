"""The bytes that the job keeps and sends, and the comparison that names a wrong one."""

import random

BLOCK = 1 << 20
_STRIDE = 40_503
"""Odd, so that a million numbers pass before a piece repeats."""


class Damaged(Exception):
    """The job found other data than it had left or sent."""


class Pattern:
    """Every piece is another stretch of the same noise, so one in another's place does not pass for it."""

    def __init__(self, seed: str) -> None:
        self._noise = random.Random(seed).randbytes(2 * BLOCK)

    def piece(self, number: int, size: int = BLOCK) -> bytes:
        start = number * _STRIDE % BLOCK
        return self._noise[start : start + size]


def compare(found: bytes, wanted: bytes, what: str, start: int = 0) -> None:
    """`start` is where in `what` they begin."""
    if found == wanted:
        return
    wrong = [at for at, (one, other) in enumerate(zip(found, wanted, strict=True)) if one != other]
    first, more = wrong[0], len(wrong) - 1
    raise Damaged(
        f"byte {start + first:,} of {what} is {found[first]:#04x}, and should be {wanted[first]:#04x}"
        + (f"; {more:,} more near it are wrong" if more else "")
    )
