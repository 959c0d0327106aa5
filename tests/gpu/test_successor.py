"""A keeper dies around each of its requests to a rank, and its successor has only the last memo."""

import itertools
import os
from contextlib import suppress

import pytest

from ranksnap.node.gpu import Gpus
from ranksnap.node.gpu.courier import Courier
from tests.fakes.gpu import GPUS
from tests.gpu import test_peers

pytestmark = [pytest.mark.root, pytest.mark.full]
team = test_peers.team


class Died(Exception):
    pass


class Mortal(Courier):
    """A keeper's `gpus`, which reach no rank and write no memo once that many moments have passed."""

    def __init__(self, fake, ranks, moments):
        super().__init__(ranks.control, 20)
        self.gpus = Gpus(fake.tools, gate=ranks.gate, changed=self.write)
        self.gpus.memory._courier = self
        self._left = itertools.count(moments, -1)
        self.dead = False
        self.memo = None

    def write(self):
        if not self.dead:
            self.memo = self.gpus.memo()

    def ask(self, *request):
        self._live()
        yield from super().ask(*request)

    def tell(self, *request):
        super().tell(*request)
        self._live()

    def _live(self):
        if (left := next(self._left)) == 0:
            self.dead = True
            if memory := self.memo.memory:  # these outlive it, and all others are closed
                memory.descriptors.update({n: os.dup(fd) for n, fd in memory.descriptors.items()})
        if left <= 0:
            raise Died


def test_shared_renewed_and_multicast_memory_comes_back_whenever_the_keeper_dies(
    fake, ranks, team, monkeypatch
):
    monkeypatch.setattr("ranksnap.node.gpu.memory.on_each", lambda ranks, work: {r: work(r) for r in ranks})
    for rank in range(3):
        ranks.do("made = fill([100])", rank)
    for moments in itertools.count():
        keeper = Mortal(fake, ranks, moments)
        keeper.gpus.lock(team, 20)
        keeper.write()
        with suppress(Died):
            keeper.gpus.checkpoint(team, renewing=team)
            keeper.gpus.restore(team, {})
        keeper.gpus.forget()

        (successor := Gpus(fake.tools, gate=ranks.gate)).take_over(keeper.memo)
        successor.restore(team, {})
        successor.unlock(team)
        if not keeper.dead:
            break
    assert moments > 30
    test_peers.assert_one_store_reaches(ranks, [0, 1, 2], b"still")
    for rank in range(3):
        ranks.do("check(made)", rank)
    ranks.finish()
    assert fake.xids() == [] and not any(map(fake.used_bytes, GPUS))
