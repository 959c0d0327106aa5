"""The keeper's descriptors of a job's GPU memory. Once the ranks let go, only these keep it alive."""

import os
import resource
from collections.abc import Callable, Iterable, Mapping


def allow_many() -> None:
    """A node's ranks may have tens of thousands of blocks."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class Descriptors:
    """By the number of their block in the index."""

    def __init__(self, changed: Callable[[], None] = lambda: None) -> None:
        """`changed` is called before one is closed, so that no memo names a number that is used again."""
        self._changed = changed
        self._fds: dict[int, int] = {}

    def __contains__(self, number: int) -> bool:
        return number in self._fds

    def __getitem__(self, number: int) -> int:
        return self._fds[number]

    def memo(self) -> dict[int, int]:
        return self._fds.copy()

    def keep(self, fds: Mapping[int, int]) -> None:
        """Takes them over, in place of any that it had."""
        self.drop(fds)
        self._fds.update(fds)

    def drop(self, numbers: Iterable[int]) -> None:
        if fds := [self._fds.pop(number) for number in numbers if number in self._fds]:
            self._changed()
        for fd in fds:
            os.close(fd)

    def drop_all(self) -> None:
        self.drop(list(self._fds))
