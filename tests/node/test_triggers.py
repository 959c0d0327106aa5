"""Checkpoints that a timer, a signal or a scheduler's repeated request sets off."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

from temporalio.client import Client

from tests.cluster import wait_until
from tests.exchange import stalled
from tests.node.steady import Steady, ending


def ask_temporal(lab, question):
    async def ask():
        return await question(await Client.connect(lab.state["temporal"]))

    return asyncio.run(ask())


def schedules(lab, job):
    async def listed(client):
        return [entry.id async for entry in await client.list_schedules() if entry.id.startswith(job.name)]

    return ask_temporal(lab, listed)


def skipped_turns(lab, job):
    async def skipped(client):
        query = f"WorkflowId STARTS_WITH '{job.name}/every' AND ExecutionStatus = 'Completed'"
        ended = [client.get_workflow_handle(turn.id) async for turn in client.list_workflows(query)]
        return [result for turn in ended if "busy with op-" in (result := await turn.result())]

    return ask_temporal(lab, skipped)


def test_a_schedule_skips_a_turn_while_an_operation_runs_keeps_few_and_ends_with_its_job(lab, new_job):
    job = new_job(Steady)
    run = job.run("n1", "a", "--every", "2s", "--keep", 1)

    def taken():
        return [op for op in job.api.operations(job.name, "succeeded") if op.actor == "root"]

    wait_until(lambda: len(taken()) >= 2, "two turns")
    wait_until(lambda: len(list(job.api.checkpoints(job.name))) == 1, "the older one to be removed")
    assert len(wait_until(lambda: schedules(lab, job), "the schedule")) == 1

    with stalled(lab, "n2"):  # so that the check of that target waits
        wait_until(lambda: job.api.operation(job.begin("migrate", node_map={"n1": "n2"})).state == "running")
        (turn, *_) = wait_until(lambda: skipped_turns(lab, job), "a turn to be skipped")
        job.api.cancel(busy := turn.split()[-1])
    assert job.outcome(busy).kind == "migrate"
    assert [e.actor for e in job.events(busy) if e.type == "cancellation_requested"] == ["admin"]

    job.end(0)
    assert ending(run)[:2] == (0, job.result("a"))
    wait_until(lambda: not schedules(lab, job), "the schedule's end")


def test_a_job_that_cannot_be_saved_gets_the_signal_itself(new_job):
    job = new_job(Steady)
    command = ("ranksnap", "run", "--job", job.name, "--checkpoint-on", "term", "--", "sh", "-c")
    script = "trap 'exit 9' TERM; exec 3>/dev/kmsg; echo ready; while :; do sleep 0.1; done"
    with job.cluster.spawn("lab", "exec", "n1", "--", *command, script) as run:
        assert run.stdout.readline() == "ready\n"
        run.send_signal(signal.SIGTERM)
        code, _, errors = ending(run)
    assert code == 9 and "was not saved" in errors and "/dev/kmsg" in errors


def test_twenty_triggers_with_one_key_make_one_checkpoint(lab, new_job):
    job = new_job()
    lab.start(job.name, {"n1": ["sleep", "600"]})
    with ThreadPoolExecutor(20) as pool:
        (id,) = set(pool.map(lambda _: job.api.checkpoint(job.name, key="preempt").id, range(20)))
    assert job.outcome(id).state == "succeeded"
    assert [checkpoint.id for checkpoint in job.api.checkpoints(job.name)] == [id]
