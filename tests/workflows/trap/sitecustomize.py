"""Put on PYTHONPATH, this makes a lab's agents, keepers and server stop or fail in a step, on demand.

A trap is a file $STEP_TRAPS/NODE.STEP. If it says `fail`, the step fails once; if `hold`, the step waits
until the file is gone. NODE.STEP.reached then appears, and NODE.abandoned once an activity is cancelled.
A step that has an undo does its real work first, so that the undo has something to do.
"""

import asyncio
import functools
import os
import sys
import time
from pathlib import Path

FOLDER = Path(os.environ.get("STEP_TRAPS", "/nonexistent"))
NODE = os.environ.get("RANKSNAP_NODE", "server")
WITHOUT_RETURN = ("before-dump", "rights", "resume", "release", "stop", "commit", "winding-up")


def spring(step):
    """Returns the file to wait on, if there is one."""
    from ranksnap.model.errors import StepError

    trap, reached = FOLDER / f"{NODE}.{step}", FOLDER / f"{NODE}.{step}.reached"
    if not trap.exists() or reached.exists():
        return None
    failing = trap.read_text() == "fail"
    reached.touch()
    if failing:
        raise (OSError if step in ("stop", "chunk") else StepError)("an injected fault")
    return trap


def wait(step):
    trap = spring(step)
    while trap and trap.exists():
        time.sleep(0.02)


async def wait_async(step):
    trap = spring(step)
    while trap and trap.exists():
        await asyncio.sleep(0.02)


def trapped(real, step):
    @functools.wraps(real)
    def call(*args, **kwargs):
        if step in WITHOUT_RETURN:
            wait(step)
        result = real(*args, **kwargs)
        wait(step)
        return result

    return call


def trap_call(owner, name, step):
    setattr(owner, name, trapped(getattr(owner, name), step))


def trap_coroutine(owner, name, step):
    real = getattr(owner, name)

    @functools.wraps(real)
    async def call(*args, **kwargs):
        try:
            if step in WITHOUT_RETURN:
                await wait_async(step)
            result = await real(*args, **kwargs)
            await wait_async(step)
            return result
        except asyncio.CancelledError:
            (FOLDER / f"{NODE}.abandoned").touch()
            raise

    setattr(owner, name, call)


def trap_keeper():
    """Every step of the table that the keeper has a method for gets a trap under its own name."""
    from ranksnap.model.step import Step
    from ranksnap.node.keeper.checkpoint_steps import CheckpointSteps
    from ranksnap.node.keeper.keeper import Keeper
    from ranksnap.node.keeper.restore_steps import RestoreSteps

    find = Step.method_of
    Step.method_of = lambda step, owner: (method := find(step, owner)) and trapped(method, step.name)
    trap_call(CheckpointSteps, "dump", "before-dump")
    trap_call(CheckpointSteps, "_save_files", "mid-dump")
    trap_call(Keeper, "_wind_up", "winding-up")
    trap_call(RestoreSteps, "_demand_rights", "rights")


def trap_agent():
    from ranksnap.node.agent import bandwidth, feed, host
    from ranksnap.node.agent.relay import Relay
    from ranksnap.node.agent.stage import Stage
    from ranksnap.storage import Store, _stream

    trap_call(_stream._Pack, "unpack", "chunk")
    trap_call(feed._Ring, "take", "mid-stream")
    trap_coroutine(Stage, "rehearse", "rehearse")
    trap_coroutine(Relay, "step", "any step")
    trap_coroutine(Relay, "dismiss", "stop")
    trap_coroutine(Store, "upload", "upload")
    trap_coroutine(bandwidth, "sample_traffic", "bandwidth")
    trap_call(host, "check_target", "check-target")
    trap_coroutine(asyncio, "to_thread", "any thread")


def trap_server():
    from ranksnap.storage import Store

    trap_coroutine(Store, "commit", "commit")


if FOLDER.exists():
    match sys.orig_argv[1:]:
        case ["-m", "ranksnap.node.keeper"]:
            trap_keeper()
        case ["-m", "ranksnap", "agent"]:
            trap_agent()
        case ["-m", "ranksnap", "server"]:
            trap_server()
