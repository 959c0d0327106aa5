"""The RDMA steps of a checkpoint and a restore, on one node."""

import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from ranksnap.model.errors import NotQuiet, StepError
from ranksnap.model.process import Process
from ranksnap.model.rdma import AdapterIds, DrainReport, IdTable, RdmaUse, shared_lids
from ranksnap.model.steps import KeyRound, KeyStanding
from ranksnap.node.linux.processes import DMABUF, descriptors
from ranksnap.node.ranks.control import Answer, Channel, printable
from ranksnap.node.ranks.rdma.answers import rows
from ranksnap.node.ranks.rdma.devices import Granted
from ranksnap.node.ranks.rdma.identity import Identity, virtual_addresses
from ranksnap.node.ranks.rdma.packing import pack, unpack
from ranksnap.node.ranks.rdma.use import Use

_SURVEYS = 8
_ANSWER_SECONDS = 20.0
"""For a request that waits on nothing, and on top of the time that a request is given to wait."""
_WORK_SECONDS = 300.0
"""For registering a rank's memory or making its connections."""


def _device_files(process: Process) -> set[tuple[int, str]]:
    found = descriptors(process.pid)
    return {(fd, path) for fd, path in found if path.startswith(("/dev/infiniband/", DMABUF))}


def _shared_real_lid(tables: Sequence[IdTable]) -> str | None:
    ports = (
        (f"the port for the job's LID {virtual}", int(real))
        for table in tables
        for ids in table.adapters
        for virtual, real in ids.addresses
        if virtual in map(str, ids.lids_in_use)
    )
    return next(shared_lids(ports), None)


def _table_lines(tables: Sequence[IdTable]) -> Iterator[str]:
    # Separate fabrics may use the same LIDs. The last line counts, so devices in use go last.
    adapters = (ids for table in tables for ids in table.adapters)
    for ids in sorted(adapters, key=lambda ids: (bool(ids.lids_in_use), bool(ids.qps or ids.keys))):
        yield f"adapter {ids.adapter}\n"
        yield from (f"address {virtual} {real}\n" for virtual, real in ids.addresses)
        for kind, packed in (("qp", ids.qps), ("key", ids.keys), ("rendezvous", ids.rendezvous)):
            yield from (f"{kind} {virtual} {real}\n" for virtual, real in unpack(packed, 2))


class Verbs:
    """Every call may be repeated. What a restore needs is in the job, and so in its checkpoint."""

    def __init__(
        self,
        control: Path,
        changed: Callable[[], None] = lambda: None,
        wake_gpus: Callable[[Sequence[Process]], None] = lambda _: None,
        granted: Granted = list,
    ) -> None:
        """`changed` is called when `awaiting_keys` has. After `wake_gpus`, those ranks may call CUDA."""
        self._changed = changed
        self._wake_gpus = wake_gpus
        self._restored = False
        """From a rebuild until the release."""
        self._channel = Channel(control, "verbs", _ANSWER_SECONDS)
        self._identity = Identity(self._channel, granted)
        self._turn = threading.Lock()
        """Keeps an operation from taking the ranks in the middle of `exchange_keys`."""
        self._held = False
        """Whether an operation has the ranks: from a drain or a rebuild until the release."""
        self._mark = secrets.token_hex(8)
        self.awaiting_keys = False

    def members(self, processes: Sequence[Process]) -> list[Process]:
        """Those that use verbs."""
        return self._channel.members(processes)

    def survey(self, processes: Sequence[Process]) -> RdmaUse:
        """What the running job uses, and what of that cannot be carried."""
        self._identity.record()
        answers, problems = self._inspect(processes)
        use = Use(answers, self._identity.bindings())
        self._identity.note_use(use.needs, use.lids_by_device)
        return RdmaUse(
            devices=tuple(use.devices),
            problems=tuple(problems),
            gpu_memory=any(rows(answers, "gpu")),
            needs=use.needs,
            lids=use.lids,
        )

    def drain(self, processes: Sequence[Process], timeout: float) -> DrainReport:
        """Holds new sends and waits for those in flight. Raises `NotQuiet`, naming the queue pair."""
        self.hold()
        self._channel.close_gate()
        if not self._identity.devices():  # a survey reads them, outside the pause
            self._identity.record()
        answers = self._wait(processes, "drain", timeout)
        sent = defaultdict(list)
        for _, address, numbers in rows(answers, "sent"):
            sent[address].append(numbers)
        return DrainReport(
            ranks=len(answers),
            gpu_memory=any(rows(answers, "gpu")),
            sent=tuple((address, pack(counts)) for address, counts in sent.items()),
        )

    def seal(self, processes: Sequence[Process], reports: Sequence[DrainReport], timeout: float) -> None:
        """Waits for all that peers have sent, and then cuts the ranks off from the device."""
        names = {a: device.name for device in self._identity.devices() for a in virtual_addresses(device)}
        names |= {str(lid): b.virtual.name for b in self._identity.bindings() for lid in b.lids_in_use}
        lines = [
            f"expect {names[address]} {qp} {peer} {count}\n"
            for report in reports
            for address, packed in report.sent
            if address in names
            for qp, peer, count in unpack(packed, 3)
        ]
        if sum(report.ranks > 0 for report in reports) > 1 and any(report.gpu_memory for report in reports):
            lines.append("await-keys\n")
            self._await_keys(True)
        self._wait(processes, "seal", timeout, "".join(lines))
        # Sealed ranks cannot change any more, so this look is the one that counts.
        answers, problems = self._inspect(processes)
        if problems:
            raise StepError(" ".join(problems))
        # No exchange of keys is planned, so a peer would go on writing under the old one.
        if (late := list(rows(answers, "gpu"))) and not any(report.gpu_memory for report in reports):
            raise NotQuiet(f"{late[0][0]} registered its first GPU memory during the drain")

    def deregister_gpu_memory(self, processes: Sequence[Process]) -> None:
        self._channel.ask(processes, "deregister", timeout=_WORK_SECONDS)

    def register_gpu_memory(self, processes: Sequence[Process]) -> IdTable:
        """The undo of `deregister_gpu_memory`, once the memory is back on the GPU."""
        return self._table(self._ask_to_register(processes, "register"))

    def _ask_to_register(self, processes: Sequence[Process], verb: str) -> list[Answer]:
        """A dma-buf is made again by the driver, and a call would crash a rank that is off its GPU."""
        pending = self._channel.ask(processes, "pending")
        self._wake_gpus([answer.process for answer in pending if "exports" in answer.body.split()])
        return self._channel.ask(processes, verb, timeout=_WORK_SECONDS)

    def rebuild(self, processes: Sequence[Process]) -> IdTable:
        """Makes new objects, on this node's devices, for ranks that CRIU has just restored."""
        self.hold()
        self._restored = True
        self._identity.settle()
        self._identity.publish()
        adapters = self._table(self._ask_to_register(processes, "rebuild")).adapters
        return IdTable(adapters=adapters, changed=bool(adapters))

    def connect(self, processes: Sequence[Process], tables: Sequence[IdTable]) -> None:
        """Tells the ranks every node's real ids. All nodes must run it at the same time."""
        if self._restored and (shared := _shared_real_lid(tables)):
            raise StepError(f"on these nodes, {shared}. Choose nodes whose ports have different LIDs")
        if any(table.changed for table in tables):
            self._publish(tables)
        self._channel.ask(processes, "connect", timeout=_WORK_SECONDS)
        self._await_keys(False)

    def release(self, processes: Sequence[Process]) -> None:
        """The undo of `drain` and `seal`."""
        body = ""
        with ExitStack() as afterwards:
            if not self.awaiting_keys:  # a process that began now would send under the old keys
                afterwards.callback(self._channel.open_gate)
            afterwards.callback(lambda: self._channel.ask(processes, "release", body))
            if any(answer.body for answer in self._channel.ask(processes, "pending")):
                # Keys have changed and no `connect` came. The ranks of this node can still be told.
                self._publish([self.register_gpu_memory(processes)], keep_others=True)
                body = "reload\n"
        self._held = self._restored = False

    def exchange_keys(self, processes: Sequence[Process], order: KeyRound) -> KeyStanding:
        """One round of `workflows/key_exchange.py`. Unlike the steps, it may come at any time."""
        with self._turn:
            if self._held:
                raise NotQuiet("an operation still holds the ranks")
            if order.marks and self._mark not in order.marks:
                raise NotQuiet("a later operation has drained the ranks")
            table = None
            if order.tables:
                self.connect(processes, order.tables)
                self._channel.open_gate()
            elif order.marks:
                table = self.register_gpu_memory(processes)
            return KeyStanding(mark=self._mark, waiting=self.awaiting_keys, table=table)

    def _await_keys(self, awaiting: bool) -> None:
        self.awaiting_keys = awaiting
        self._changed()

    def hold(self) -> None:
        """Until `release`, `exchange_keys` leaves the ranks alone."""
        with self._turn:
            self._held, self._mark = True, secrets.token_hex(8)

    def _wait(self, processes: Sequence[Process], verb: str, seconds: float, body: str = "") -> list[Answer]:
        body = f"within {round(seconds * 1000)}\n{body}"
        return self._channel.ask(processes, verb, body, timeout=seconds + _ANSWER_SECONDS)

    def _inspect(self, processes: Sequence[Process]) -> tuple[list[Answer], list[str]]:
        before = {process: _device_files(process) for process in processes}
        answers = self._channel.ask(processes, "survey")
        problems = [f"{process} {printable(text)}" for process, text, _ in rows(answers, "problem")]
        for process, files in before.items():
            unclaimed = self._unclaimed(process, files, answers)
            if any(path.startswith(DMABUF) for path in unclaimed):
                problems.append(
                    f"{process} has a dma-buf open, which is carried only in a process that got it from CUDA "
                    "and uses RDMA. Close it once it is registered."
                )
            if paths := [path for path in unclaimed if not path.startswith(DMABUF)]:
                problems.append(
                    f"{process} opened {printable(', '.join(paths))} behind the back of ranksnap's verbs "
                    "library. Link libibverbs dynamically, keep LD_PRELOAD, and do not use RTLD_DEEPBIND."
                )
        return answers, problems

    def _unclaimed(self, process: Process, files: set[tuple[int, str]], answers: list[Answer]) -> list[str]:
        """The library may close a file just before it answers, and then open another under that number."""
        for _ in range(_SURVEYS):
            claimed = {int(fd) for rank, fd, _ in rows(answers, "fd") if rank == process}
            files = {(fd, path) for fd, path in files if fd not in claimed}
            if not (files := files and files & _device_files(process)):
                break
            answers = self._channel.ask([process], "survey")
        return sorted({path for _, path in files})

    def _table(self, answers: Sequence[Answer]) -> IdTable:
        found: dict[tuple[str, str], list[tuple[int, ...]]] = defaultdict(list)
        for kind in ("qp", "key", "rendezvous"):
            for _, name, numbers in rows(answers, kind):
                found[kind, name].append(numbers)
        adapters = tuple(
            AdapterIds(
                adapter=binding.adapter,
                addresses=tuple(binding.addresses()),
                qps=pack(found["qp", binding.virtual.name]),
                keys=pack(found["key", binding.virtual.name]),
                rendezvous=pack(found["rendezvous", binding.virtual.name]),
                lids_in_use=binding.lids_in_use,
            )
            for binding in self._identity.bindings()
        )
        moved = any(old != new for ids in adapters for old, new in ids.addresses)
        # A table that is in force must be replaced even by one that changes nothing.
        changed = moved or any(found.values()) or self._channel.read("ids") is not None
        return IdTable(adapters=adapters, changed=changed)

    def _publish(self, tables: Sequence[IdTable], *, keep_others: bool = False) -> None:
        self._identity.publish()
        data = "".join(_table_lines(tables)).encode()
        if keep_others:
            ours = tuple(b"%d\n" % ids.adapter for table in tables for ids in table.adapters)
            sections = (self._channel.read("ids") or b"").split(b"adapter ")[1:]
            data += b"".join(b"adapter " + section for section in sections if not section.startswith(ours))
        self._channel.write("ids", data)
