"""The keeper's steps in any order, with repeats, failures and lease expiry, never leave the job paused."""

from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from ranksnap.model.attempt import Attempt, Limits
from ranksnap.model.errors import RankLost, RanksnapError, StepError
from ranksnap.model.rdma import IdTable
from ranksnap.model.steps import CUDA_CHECKPOINT, DRAIN, DUMP, QUIESCE, IdTables
from ranksnap.node.keeper.attempts import Attempts
from ranksnap.node.keeper.lease import RETRY_SECONDS, Lease
from ranksnap.node.state.image import Image
from ranksnap.node.state.keeper_protocol import UndoOrder

LEASE = 15
LIMITS = Limits(
    lease_seconds=LEASE,
    gpu_lock_seconds=1,
    drain_seconds=1,
    step_seconds=1,
    transfer_seconds=1,
    degraded_below=1,
)
STEPS = (QUIESCE, DRAIN, CUDA_CHECKPOINT, DUMP)


def attempt(position=1, number=1, max_pause=None):
    details = {"job": "a", "operation": "op", "actor": "a", "limits": LIMITS}
    return Attempt(position=position, number=number, max_pause_seconds=max_pause, **details)


attempts = st.builds(attempt, st.integers(1, 2), st.integers(1, 2))
steps = st.sampled_from(STEPS)


class Keeper(RuleBasedStateMachine):
    """The real lease, over steps that only note what they hold."""

    def __init__(self):
        super().__init__()
        self.now = self.heard = 0.0
        self.lease = Lease(lambda: self.now)
        self.held = {}
        self.ran = set()
        self.given_up = set()
        self.newest = (0, 0)
        self.stuck = set()

    def let_go(self, step):
        if step in self.stuck:
            raise StepError("the call hangs")
        self.given_up.add(self.held.pop(step))

    @rule(attempt=attempts, step=steps, fails=st.booleans(), takes=st.sampled_from([0, 1, 2 * LEASE]))
    def step(self, attempt, step, fails, takes):
        def do():
            assert (attempt.fence, step) not in self.ran, "a repeat ran again"
            assert attempt.fence not in self.given_up, "a step ran after its attempt was undone"
            assert attempt.fence >= self.newest, "a step of an older attempt ran"
            self.ran.add((attempt.fence, step))
            self.newest, self.heard = attempt.fence, self.now
            self.lease.will_undo(step, lambda: self.let_go(step))
            self.lease.start_pause()
            self.held[step] = attempt.fence
            self.now += takes
            if fails:
                raise StepError("it failed")

        with suppress(RanksnapError):
            self.lease.step(attempt, step, do)

    @rule(attempt=attempts)
    def resume(self, attempt):
        def do():
            assert attempt.fence not in self.given_up, "a dump counted though its node had let go"
            self.heard = self.now
            self.lease.unwind()
            self.lease.finish()
            assert not self.held

        with suppress(RanksnapError):
            self.lease.step(attempt, "resume", do)

    @rule(attempt=attempts, step=steps)
    def undo(self, attempt, step):
        with suppress(RanksnapError):
            self.lease.undo(attempt, lambda: self.lease.unwind(step))
            assert self.held.get(step) != attempt.fence
            self.given_up.add(attempt.fence)

    @rule(attempt=attempts)
    def renew(self, attempt):
        if self.lease.renew(attempt):
            self.heard = self.now

    @rule(seconds=st.sampled_from([1, LEASE - 1, LEASE]))
    def time_passes(self, seconds):
        self.now += seconds
        self.lease.tick()
        assert not self.held or self.now - self.heard < LEASE or self.held.keys() <= self.stuck

    @rule(step=steps)
    def an_undo_hangs(self, step):
        self.stuck.add(step)

    @invariant()
    def one_attempt_at_a_time(self):
        assert len(set(self.held.values())) <= 1

    def teardown(self):
        self.stuck.clear()
        self.now += LEASE + RETRY_SECONDS
        self.lease.tick()
        assert not self.held


TestAnyOrder = Keeper.TestCase
TestAnyOrder.settings = settings(max_examples=300, stateful_step_count=25, deadline=None)


@pytest.fixture
def paused():
    world = SimpleNamespace(now=0.0, undone=[])
    world.lease = Lease(lambda: world.now)

    def pause(attempt):
        for step in STEPS:
            world.lease.step(
                attempt, step, lambda s=step: world.lease.will_undo(s, lambda: world.undone.append(s))
            )
        world.lease.start_pause()

    world.pause = pause
    return world


def test_an_expired_lease_undoes_in_reverse_and_refuses_what_comes_late(paused):
    paused.pause(attempt())
    paused.now = LEASE
    paused.lease.tick()
    assert paused.undone == list(reversed(STEPS))
    assert paused.lease.pause_seconds == LEASE
    with pytest.raises(StepError, match="lease of 15 s ran out"):
        paused.lease.step(attempt(), "resume", pytest.fail)


def test_an_attempt_that_failed_to_resume_runs_no_further_step(paused):
    def pause():
        paused.lease.will_undo(QUIESCE, Mock(side_effect=[StepError("the call hangs"), None]))
        paused.lease.will_undo(DRAIN, lambda: None)

    paused.lease.step(attempt(), "pause", pause)
    for _ in range(2):
        with pytest.raises(RankLost, match="the call hangs"):
            paused.lease.step(attempt(), "resume", paused.lease.unwind)
    with pytest.raises(StepError, match="could not be undone"):
        paused.lease.step(attempt(), "dump", Mock())
    paused.now = LEASE
    paused.lease.tick()
    assert not paused.lease.holding


def test_no_renewal_takes_a_pause_past_max_pause(paused):
    paused.pause(short := attempt(max_pause=2))
    paused.now = 1.5
    assert paused.lease.renew(short) and paused.lease.bounded(10) == 0.5
    paused.now = 2
    paused.lease.tick()
    assert len(paused.undone) == len(STEPS) and not paused.lease.renew(short)


@pytest.fixture
def keeper(tmp_path, monkeypatch):
    """The keeper's real steps and dispatch, over a job that only notes what is done to it."""
    monkeypatch.setenv("RANKSNAP_NODE_DIR", str(tmp_path))
    world = SimpleNamespace(now=0.0, job=Mock())
    world.job.processes.return_value = []
    world.lease = Lease(lambda: world.now)
    world.attempts = Attempts(world.job, Mock(), world.lease, Mock())
    world.undo = lambda attempt, step, **tables: world.attempts.undo(
        attempt, UndoOrder(step=step.name, tables=IdTables(**tables))
    )
    return world


def test_keys_that_arrive_after_the_lease_has_run_out_are_still_delivered(keeper):
    keeper.lease.step(attempt(), "drain", lambda: keeper.lease.will_undo(DRAIN, lambda: None))
    keeper.now = LEASE
    keeper.lease.tick()
    assert not keeper.lease.holding
    keeper.undo(attempt(), DRAIN, tables=[IdTable()])
    keeper.job.verbs.connect.assert_called_once_with([], (IdTable(),))


def test_a_late_undo_leaves_the_next_attempts_image_and_keys_alone(keeper):
    first, second = attempt(number=1), attempt(number=2)
    for each in (first, second):
        keeper.lease.step(each, "stage", Image.of(each).create)

    keeper.undo(first, CUDA_CHECKPOINT)
    keeper.undo(first, DRAIN, tables=[IdTable()])
    Image.of(first).remove()  # as the agent does, for `stage` and `upload`
    assert Image.of(second).criu.exists() and not keeper.job.verbs.connect.called

    keeper.undo(second, CUDA_CHECKPOINT)
    assert list(Image.home().iterdir()) == []


def test_an_attempt_reports_no_keys_of_the_one_before(keeper):
    keeper.job.verbs.register_gpu_memory.return_value = IdTable()
    assert keeper.undo(attempt(number=1), CUDA_CHECKPOINT, wanted=True).table == IdTable()
    assert keeper.undo(attempt(number=2), CUDA_CHECKPOINT).table is None
