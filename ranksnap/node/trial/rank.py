"""One rank of the job, and what it does for each order."""

import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from ranksnap.model.trial import (
    HOST_MEMORY,
    HOST_MIB,
    NEW_TCP,
    PLACES,
    TCP,
    Outcome,
    Peer,
    RankAnswer,
    RankOrder,
    RankPlan,
    Speed,
)
from ranksnap.node.holder.cuda import CudaError
from ranksnap.node.trial.exercise import Exercise, Lacking, Worker
from ranksnap.node.trial.gpu import Gpu, GpuBuffer
from ranksnap.node.trial.links import Links
from ranksnap.node.trial.memory import HostBuffer, Memory
from ranksnap.node.trial.pattern import BLOCK, Pattern

_PATIENCE_SECONDS = 60
_GPU_MIB_A_SECOND = 100
_Beginning = Callable[[Pattern], Exercise]


class Rank:
    _plan: RankPlan
    _links: Links

    def __init__(self) -> None:
        self._gpu: Gpu | None = None
        self._workers: dict[str, Worker] = {}
        self._new: dict[str, Callable[[], Exercise]] = {}
        """What is begun anew for each check."""

    def obey(self, order: RankOrder) -> RankAnswer:
        try:
            answer = self._obey(order)
        except (OSError, CudaError) as error:
            return RankAnswer(error=str(error))
        return answer.replace(peer=Peer(part=self._plan.part, listener=self._links.listener))

    def _obey(self, order: RankOrder) -> RankAnswer:
        workers = {check: worker for check, worker in self._workers.items() if check not in order.leave_out}
        match order:
            case RankOrder(verb="prepare", plan=RankPlan() as plan):
                self._plan, self._gpu = plan, Gpu(plan.gpu.uuid) if plan.gpu else None
                self._links = Links(plan, self._gpu)
            case RankOrder(verb="connect", peer=Peer() as peer):
                self._connect(peer, order.leave_out)
            case RankOrder(verb="check"):
                new = {c: Worker(b, lasting=False) for c, b in self._new.items() if c not in order.leave_out}
                checks = {check: worker.check() for check, worker in (workers | new).items()}
                return RankAnswer(outcomes=tuple(self._outcomes(checks)))
            case RankOrder(verb="rest"):
                resting = {check: worker.rest() for check, worker in self._workers.items()}
                wait([resting[check] for check in workers], _PATIENCE_SECONDS)
            case RankOrder(verb="measure"):
                return self._measure(workers)
        return RankAnswer()

    def _connect(self, peer: Peer, leave_out: Collection[str]) -> None:
        for check, begin, lasting in self._exercises(peer):
            if check not in leave_out:
                ready = partial(begin, Pattern(f"{self._plan.part} {self._links.listener} {check}"))
                if lasting:
                    self._workers[check] = Worker(ready)
                else:
                    self._new[check] = ready

    def _exercises(self, peer: Peer) -> Iterator[tuple[str, _Beginning, bool]]:
        plan, links, gpu = self._plan, self._links, self._gpu
        yield HOST_MEMORY, lambda pattern: Memory(HostBuffer(HOST_MIB * BLOCK), pattern), True
        if gpu and plan.gpu:
            size = plan.gpu.mib * BLOCK
            yield plan.gpu.check, lambda pattern: Memory(GpuBuffer(gpu, size), pattern), True
        yield TCP, partial(links.over_tcp, peer), True
        yield NEW_TCP, partial(links.over_new_tcp, peer), False
        for index, port in enumerate(plan.ports):
            yield port.new_check, partial(links.over_rdma, peer, index, "host", lasting=False), False
            for place in PLACES if gpu else PLACES[:1]:
                begin = partial(links.over_rdma, peer, index, place, lasting=True)
                yield port.check(place, plan.gpu), begin, True

    def _outcomes(self, checks: dict[str, Future[Any]]) -> Iterator[Outcome]:
        seconds = _PATIENCE_SECONDS + (self._plan.gpu.mib // _GPU_MIB_A_SECOND if self._plan.gpu else 0)
        deadline = time.monotonic() + seconds
        for check, future in checks.items():
            wait([future], deadline - time.monotonic())
            silence = TimeoutError(f"it made no progress for {seconds} s")
            error = self._links.faults.get(check) or (future.exception() if future.done() else silence)
            if error:
                result = "not tried" if isinstance(error, Lacking) else "failed"
                yield Outcome(check=check, result=result, detail=str(error) or repr(error))
            else:
                yield Outcome(check=check, result="passed")

    def _measure(self, workers: dict[str, Worker]) -> RankAnswer:
        """One at a time. The outcomes are those of the measurements that failed."""
        speeds, outcomes = [], []
        for check, worker in workers.items():
            (outcome,) = self._outcomes({check: (future := worker.measure())})
            if outcome.result != "passed":
                outcomes.append(outcome)
            elif pace := future.result():
                speeds.append(Speed(check=check, **pace._asdict()))
        return RankAnswer(outcomes=tuple(outcomes), speeds=tuple(speeds))
