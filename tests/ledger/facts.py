"""Short ways to make events."""

import secrets
from datetime import UTC, datetime

from ranksnap.model import events as ev
from ranksnap.model.job import Member
from ranksnap.model.operation import Checkpoint, OperationRequest


def op(number):
    return f"op-{number:016x}"


def event(body, operation=None, job="train", **fields):
    fields = {"key": secrets.token_hex(8), "time": datetime.now(UTC), "actor": "research"} | fields
    return ev.NewEvent(job=job, operation=operation, body=body, **fields)


def joined(node, size=2, keeper=None, user="", **fields):
    member = Member(node=node, keeper=keeper or f"k-{node}", user=user)
    return event(ev.NodeJoined(member=member, size=size, program="python"), **fields)


def left(node, reason="exited", exit_code=None, keeper=None, **fields):
    body = ev.NodeLeft(node=node, keeper=keeper or f"k-{node}", reason=reason, exit_code=exit_code)
    return event(body, **fields)


def requested(number, kind="checkpoint", job="train", checkpoint=None, **fields):
    request = OperationRequest(id=op(number), kind=kind, job=job, checkpoint=checkpoint)
    return event(ev.OperationRequested(request=request), op(number), job, **fields)


def step(number, name, node, state="completed", note="", gpus=(), seconds=0.25, **fields):
    started = fields.get("time", datetime.now(UTC))
    body = ev.StepEnded(
        type=f"step_{state}", step=name, node=node, started=started, seconds=seconds, note=note, gpus=gpus
    )
    return event(body, op(number), **fields)


def committed(number, job="train", rehearsed=False, **fields):
    checkpoint = Checkpoint(
        id=op(number),
        job=job,
        created=fields.get("time", datetime.now(UTC)),
        nodes=("n1", "n2"),
        digest="d" * 64,
        size=4096,
        stored_bytes=1024,
        rehearsed=rehearsed,
    )
    return event(ev.CheckpointCommitted(checkpoint=checkpoint), op(number), job, **fields)


def verified(number, checkpoint, rehearsed=True, **fields):
    body = ev.CheckpointVerified(checkpoint=op(checkpoint), nodes=("n3", "n4"), rehearsed=rehearsed)
    return event(body, op(number), **fields)


def removed(number, **fields):
    return event(ev.CheckpointRemoved(checkpoint=op(number)), **fields)


def restored(number, checkpoint, nodes, **fields):
    members = tuple(Member(node=node, keeper=f"k-{node}") for node in nodes)
    return event(ev.JobRestored(checkpoint=op(checkpoint), members=members), op(number), **fields)


def finished(number, outcome="succeeded", error=None, pause=None, **fields):
    return event(
        ev.OperationFinished(outcome=outcome, error=error, pause_seconds=pause), op(number), **fields
    )


def checkpointed(number, rehearsed=False, **fields):
    made = committed(number, rehearsed=rehearsed, **fields)
    return [requested(number, **fields), made, finished(number, **fields)]
