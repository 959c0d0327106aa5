"""Takes the GPU memory that a node's ranks own away from them, and gives it back.

The invariant: at every moment, each block has a descriptor in a rank or in `Memory.descriptors`. The keeper
takes its own before any rank lets go, and gives one up only to the rank that renews the block.
"""

import os
import pickle
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from ranksnap.model.errors import NotQuiet, RankLost, StepError
from ranksnap.model.process import Process
from ranksnap.node.gpu import blocks, descriptors, host_memory
from ranksnap.node.gpu.blocks import Index, Listed, Member
from ranksnap.node.gpu.courier import Courier, Item
from ranksnap.node.linux.processes import alive
from ranksnap.node.ranks.parallel import on_each

Groups = list[list[Listed]]


class MemoryMemo(NamedTuple):
    pickled_index: bytes
    descriptors: dict[int, int]
    absent: set[int]
    all_let_go: bool
    made: set[int]


class Memory:
    def __init__(
        self, control: Path, call_seconds: float, changed: Callable[[], None] = lambda: None
    ) -> None:
        """`changed` has a new memo written, for the keeper's successor."""
        self._changed = changed
        self._pickled_index = b""
        self._courier = Courier(control, call_seconds)
        self.index = Index()
        self.descriptors = descriptors.Descriptors(changed)
        self.absent: set[int] = set()
        """The `job_pid` of each rank that has let go, or may have."""
        self._all_let_go = True
        self._made: set[int] = set()
        """The blocks that have been renewed or founded since."""

    def memo(self) -> MemoryMemo | None:
        if not (absent := self.absent.copy()):
            return None
        made = self._made.copy()  # first, since a block counts as made only once its descriptor is kept
        return MemoryMemo(self._pickled_index, self.descriptors.memo(), absent, self._all_let_go, made)

    def take_over(self, memo: MemoryMemo) -> None:
        self._pickled_index, fds, self.absent, self._all_let_go, self._made = memo
        self.index = pickle.loads(self._pickled_index)
        self.descriptors.keep(fds)

    @contextmanager
    def listed(self, processes: Sequence[Process]) -> Iterator[Groups]:
        """While the job runs, one rank's list may not fit another's. The descriptors last for the block."""
        with ExitStack() as opened:

            def ask(process: Process) -> list[Listed]:
                found = []
                try:
                    for line, fd in self._courier.ask(process, "list"):
                        opened.callback(os.close, fd)
                        found.append(Listed.parse(process, line, fd))
                except StepError:
                    if alive(process):
                        raise
                return found

            descriptors.allow_many()
            lists = on_each(self._courier.members(processes), ask)
            yield blocks.group([item for found in lists.values() for item in found])

    def take(self, ranks: Sequence[Process], renewing: Collection[Process], any_gpu: str) -> None:
        """For ranks that are idle behind their gates. They keep their memory until `part`."""
        with self.listed(ranks) as groups:
            for process, problem in blocks.problems(groups):
                raise NotQuiet(f"{process} {problem}")
            self.index = blocks.index_of(groups, renewing, any_gpu)
            kept = {n: same[0].fd for n, same in enumerate(groups) if same[0].kind != "multicast"}
            self.descriptors.keep({number: os.dup(fd) for number, fd in kept.items()})

    def part(self, ranks: Sequence[Process]) -> None:
        """Whatever happens, `give_back` is owed."""
        self._pickled_index = pickle.dumps(self.index)  # once, since it is large and memos are many
        self._all_let_go = False
        self.expect(self.index)
        self._changed()
        self._let_go([rank for rank in ranks if rank.job_pid in self.absent])

    def expect(self, index: Index) -> None:
        """For ranks that have been restored without their memory. Its descriptors are yet to come."""
        descriptors.allow_many()
        self.index, self._made = index, set()
        self.absent = {member.job_pid for block in index.blocks for member in block.members}

    def _let_go(self, ranks: Sequence[Process]) -> None:
        members = self._members()

        def let_go(rank: Process) -> None:
            self._courier.tell(rank, "release")
            self._courier.tell(
                rank, "park", [Item(str(m.name)) for _, m in members[rank.job_pid] if m.is_open]
            )

        on_each(ranks, let_go)
        self._all_let_go = True
        self._changed()  # a second release would free memory that has been renewed

    def give_back(
        self, running: Sequence[Process], stuck: Collection[int], end_copy: Callable[[], None]
    ) -> None:
        """It may be repeated. `stuck` has the `job_pid` of each live rank that cannot call the driver yet.

        After `end_copy`, the memory must have its contents, and no holder may have a reference to it.
        """
        self.absent &= {*stuck, *(rank.job_pid for rank in running)}
        waiting = self._tied_to(set(stuck))
        ranks = [rank for rank in running if rank.job_pid in self.absent - waiting]
        try:
            if not self._all_let_go:
                self._let_go([rank for rank in running if rank.job_pid in self.absent])
            self._make(ranks, end_copy)
            self._map(ranks)
        except StepError as error:
            raise RankLost(f"GPU memory could not be given back: {error}") from None
        finally:
            self._changed()
        if held := [str(rank) for rank in running if rank.job_pid in self.absent]:
            raise RankLost(f"{', '.join(held)} must wait for a rank that shares multicast memory with them")

    def forget(self) -> None:
        """Frees all that no rank has."""
        self.descriptors.drop_all()
        self.index, self.absent = Index(), set()

    def _tied_to(self, stuck: set[int]) -> set[int]:
        """A multicast object is made by all of its members together."""
        teams = [{m.job_pid for m in b.members} for b in self.index.blocks if b.kind == "multicast"]
        while more := {pid for team in teams if team & stuck for pid in team} - stuck:
            stuck = stuck | more
        return stuck

    def _members(self) -> dict[int, list[tuple[int, Member]]]:
        """For each `job_pid`, with the number of the block."""
        found = defaultdict(list)
        for number, block in enumerate(self.index.blocks):
            for member in block.members:
                found[member.job_pid].append((number, member))
        return found

    def _make(self, ranks: Sequence[Process], end_copy: Callable[[], None]) -> None:
        """Has one member of a block make it anew, where that is needed, before the others are given it."""
        ready = {rank.job_pid for rank in ranks}
        renewals: dict[int, dict[int, int]] = defaultdict(dict)
        foundings: dict[int, dict[int, str]] = defaultdict(dict)
        for number, block in enumerate(self.index.blocks):
            present = [m for m in block.members if m.job_pid in ready and not m.is_open]
            if number in self._made or not present:
                continue
            if block.renews and present[0] == block.members[0]:
                renewals[present[0].job_pid][number] = present[0].name
            elif block.kind == "multicast":  # the survivors go on without a member that has died
                devices = block.devices - sum(m.devices for m in block.members if m.job_pid not in ready)
                foundings[present[0].job_pid][number] = f"{present[0].name} {devices} {block.size}"
        # The gate does not hold a thread back from host memory, once that is mapped.
        if renewals or any(block.kind == "host" for block in self.index.blocks):
            end_copy()

        def make(rank: Process) -> None:
            if names := renewals.get(rank.job_pid):
                offered = [
                    Item(str(name), self.descriptors[n]) for n, name in names.items() if n in self.descriptors
                ]
                self._courier.tell(rank, "adopt", offered)
                self.descriptors.drop(names)
                room = host_memory.spare(rank.pid) // len(renewals)
                self._gather(rank, "renew", {number: f"{name} {room}" for number, name in names.items()})
            self._gather(rank, "found", foundings.get(rank.job_pid, {}))

        on_each(ranks, make)
        self._changed()

    def _gather(self, rank: Process, verb: str, lines: dict[int, str]) -> None:
        made = {}
        try:
            answers = self._courier.ask(rank, verb, [Item(line) for line in lines.values()])
            for (_, fd), number in zip(answers, lines, strict=False):
                made[number] = fd
        finally:
            self.descriptors.keep(made)
            self._made.update(made)

    def _map(self, ranks: Sequence[Process]) -> None:
        """No rank binds before all have joined, since a bind would wait for them for ever."""
        members, kinds = self._members(), [block.kind for block in self.index.blocks]

        def adopt(rank: Process) -> None:
            own = [(n, member) for n, member in members[rank.job_pid] if n in self.descriptors]
            items = [
                Item(f"{member.name} {kinds[n] == 'multicast':d}", self.descriptors[n]) for n, member in own
            ]
            self._courier.tell(rank, "adopt", items)
            if "multicast" in kinds:
                self._courier.tell(rank, "join")
            else:
                finish(rank)

        def finish(rank: Process) -> None:
            self._courier.tell(rank, "map")
            self.absent.discard(rank.job_pid)

        on_each(ranks, adopt)
        on_each([rank for rank in ranks if rank.job_pid in self.absent], finish)
