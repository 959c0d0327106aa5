"""Memory of which the job knows every byte."""

import ctypes
import mmap
from typing import Protocol

from ranksnap.node.trial.exercise import Exercise, Pace
from ranksnap.node.trial.pattern import BLOCK, Pattern, compare


class Buffer(Protocol):
    address: int
    size: int

    def read(self, offset: int, size: int) -> bytes: ...

    def write(self, offset: int, data: bytes) -> None: ...

    def measure(self) -> Pace | None: ...


class HostBuffer:
    def __init__(self, size: int) -> None:
        self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        self.address, self.size = ctypes.addressof(ctypes.c_char.from_buffer(self._memory)), size

    def read(self, offset: int, size: int) -> bytes:
        return self._memory[offset : offset + size]

    def write(self, offset: int, data: bytes) -> None:
        self._memory[offset : offset + len(data)] = data

    def measure(self) -> None:
        return None


class Memory(Exercise):
    """The first quarter keeps changing. The last holds zeros, which a checkpoint treats differently."""

    def __init__(self, buffer: Buffer, pattern: Pattern) -> None:
        self._buffer, self._pattern = buffer, pattern
        count = buffer.size // BLOCK
        self._changing = count // 4
        self._numbers = [block if block < count - count // 4 else None for block in range(count)]
        self._next = count
        for block in range(count):
            buffer.write(block * BLOCK, self._content(block))

    def step(self) -> None:
        block = self._next % self._changing
        self._verify(block)  # or the write would hide damage
        self._numbers[block], self._next = self._next, self._next + 1
        self._buffer.write(block * BLOCK, self._content(block))

    def inspect(self) -> None:
        for block in range(len(self._numbers)):
            self._verify(block)

    def measure(self) -> Pace | None:
        return self._buffer.measure()

    def _content(self, block: int) -> bytes:
        number = self._numbers[block]
        return bytes(BLOCK) if number is None else self._pattern.piece(number)

    def _verify(self, block: int) -> None:
        what = f"its {self._buffer.size // BLOCK:,} MiB"
        compare(self._buffer.read(block * BLOCK, BLOCK), self._content(block), what, block * BLOCK)
