"""Steps, faults and undos in any order: the ranks get their memory back, and no stale copy counts."""

import os
import signal
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from ranksnap.model.errors import RanksnapError
from ranksnap.node.gpu import host_memory
from tests.fakes.gpu import HOLDER

pytestmark = pytest.mark.root

FAULTS = [
    *(
        (action, 1, "fail")
        for action in ("lock", "checkpoint", "restore", "unlock", "import", "map", "create")
    ),
    *((call, HOLDER, fault) for call in ("context", "import", "copy") for fault in ("fail", "kill")),
]


@pytest.mark.parametrize("examples", [10, pytest.param(200, marks=pytest.mark.full)])
def test_no_order_costs_a_rank_its_memory(fake, ranks, owner, image, examples):
    job = ranks.start("gpu_puppet.py", 2)
    ranks.do("from gpu_owner import *; made = fill([100, 3 * MIB]); offer('t', shared := allocate(2 * MIB))")
    ranks.do("from gpu_owner import *; made = fill([100]); shared = open_offer('t')", 1)

    class Checkpoints(RuleBasedStateMachine):
        """The keeper's side of one attempt after another."""

        def __init__(self):
            super().__init__()
            self.copy, self.steps, self.mark = None, [], b""

        @precondition(lambda self: not self.copy)
        @rule(renewing=st.sampled_from([(), job]), staged=st.booleans(), wanted=st.booleans())
        def begin(self, renewing, staged, wanted):
            self.mark = os.urandom(16)
            ranks.do(f"put(shared, {self.mark!r})", 1)
            host_memory.free(image)
            self.copy = copy = owner.saving(image, lambda: wanted)
            self.steps = [lambda: owner.lock(job, 20), lambda: owner.checkpoint(job, None, copy, renewing)]
            if staged:
                self.steps.insert(0, lambda: copy.prepare(job, renewing))

        @precondition(lambda self: self.steps)
        @rule(count=st.integers(1, 3))
        def go_on(self, count):
            try:
                for step in self.steps[:count]:
                    step()
                del self.steps[:count]
            except RanksnapError:
                self.steps.clear()

        @rule(fault=st.sampled_from(FAULTS))
        def a_call_begins_to_fail(self, fault):
            fake.inject(*fault)

        @precondition(lambda self: self.copy)
        @rule()
        def the_holders_die(self):
            for pid in fake.holders():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

        @precondition(lambda self: self.copy)
        @rule(mended=st.booleans())
        def undo(self, mended):
            """As the lease does it: an undo that fails does not stop the next, and is tried again later."""
            self.steps.clear()
            if mended:
                fake.clear()
            errors = []
            for undo in (lambda: owner.restore(job, {}, None, self.copy), lambda: owner.unlock(job)):
                try:
                    undo()
                except RanksnapError as error:
                    errors.append(error)
            assert not (mended and errors), errors
            if not errors:
                self.check()

        def check(self):
            ranks.do(f"check(made); assert get(shared, 16) == {self.mark!r}; put(shared, bytes(16))")
            self.copy.close()
            self.copy = None
            if (image / "whole").exists():
                assert self.mark in (image / "0.pages").read_bytes()

        def teardown(self):
            fake.clear()
            if self.copy:
                self.undo(mended=True)

    limits = settings(
        max_examples=examples, stateful_step_count=12, deadline=None, suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(Checkpoints, settings=limits)
    ranks.finish()
    assert fake.xids() == []
