"""What a keeper leaves for its successor. It is written before each change that would have to be undone.

Only forks of one process read it, so it is no stored format, and may change with any release.
"""

import os
import pickle
import struct
from typing import NamedTuple, cast

from ranksnap.model.attempt import Attempt
from ranksnap.node.keeper.attempts import AttemptsMemo
from ranksnap.node.keeper.workload import WorkloadMemo

_PLACE = struct.Struct("QQ")
"""Where the latest memo starts, and its length."""


class Memo(NamedTuple):
    job: WorkloadMemo
    attempts: AttemptsMemo
    confirmed: Attempt | None
    dismissed_by: Attempt | None
    evicted: bool


class Slate:
    """It is in memory, since a memo holds the job's secrets, and must not depend on room on a disk."""

    def __init__(self) -> None:
        self._file = os.memfd_create("ranksnap-memo")
        os.write(self._file, _PLACE.pack(_PLACE.size, 0))

    @property
    def written(self) -> bool:
        return self._place()[1] > 0

    def write(self, memo: Memo) -> None:
        """Beside the last one, which counts until this one is whole."""
        data, (start, length) = pickle.dumps(memo), self._place()
        start = _PLACE.size if _PLACE.size + len(data) <= start else start + length
        os.pwrite(self._file, data, start)
        os.pwrite(self._file, _PLACE.pack(start, len(data)), 0)

    def read(self) -> Memo | None:
        start, length = self._place()
        return cast(Memo, pickle.loads(os.pread(self._file, length, start))) if length else None

    def _place(self) -> tuple[int, int]:
        return _PLACE.unpack(os.pread(self._file, _PLACE.size, 0))
