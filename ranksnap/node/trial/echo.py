"""Numbered messages that a peer sends back."""

from ranksnap.node.trial.exercise import Exercise
from ranksnap.node.trial.pattern import Pattern, compare

MESSAGE = 32 << 10
"""It fits in a socket's buffers, so sending one never waits for the peer."""


class Echoed(Exercise):
    """Between steps one message is always under way or unread, so every checkpoint has to carry one."""

    def __init__(self, pattern: Pattern) -> None:
        self._pattern = pattern
        self._number = 0
        self._awaited = False

    def step(self) -> None:
        self.inspect()
        self._send(self._number, self._pattern.piece(self._number, MESSAGE))
        self._awaited = True

    def inspect(self) -> None:
        if self._awaited:
            number = self._number
            compare(self._receive(number), self._pattern.piece(number, MESSAGE), f"message {number:,}")
            self._number, self._awaited = number + 1, False

    def _send(self, number: int, message: bytes) -> None:
        raise NotImplementedError

    def _receive(self, number: int) -> bytes:
        raise NotImplementedError
