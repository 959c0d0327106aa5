"""An operator's day: `drain`, `checkpoint --wait`, and the store's use in `ls`."""

import asyncio
import itertools
import json
import secrets

import pytest
from temporalio.client import Client

from ranksnap.api.schemas import NewCheckpoint
from ranksnap.cli.drain import _Drain
from ranksnap.cli.patience import when_free
from ranksnap.model.access import Scope
from tests.exchange import api
from tests.ledger import facts as f


def test_a_checkpoint_waits_for_a_job_that_is_joining_and_no_longer_than_it_was_told(service):
    job = service.job(size=2)
    late = service.ranksnap("checkpoint", job, "--wait", "100ms", check=False)
    assert (late.code, "0.1 s of --wait are over. The job was not touched" in late.stderr) == (1, True)
    with service.spawn("checkpoint", job, "--wait", "9m", "--json") as command, service.client() as client:
        assert command.stderr.readline() == f"only 1 of the 2 nodes of job {job} have joined. Waiting.\n"
        assert list(client.operations(job)) == []
        service.record(f.joined("other", keeper="k2", job=job), f.left("other", keeper="k2", job=job))
        assert "has already ended on other" in json.loads(command.stdout.read())["error"]


def test_a_wait_goes_on_when_another_operation_gets_in_first(service):
    job, rival, turns = service.job(size=1), secrets.randbits(60), itertools.count()
    service.record(f.left("absent", keeper=service.client().job(job).members[0].keeper, job=job))
    with service.client() as client:

        def conduct(key):
            # A request that has no workflow may be closed by the server at any time, so it is put in whole.
            if next(turns) == 0:
                service.record(f.requested(rival, job=job), f.requested(rival + 1, job=job))
                service.record(f.finished(rival + 1, "refused", job=job), f.finished(rival, job=job))
                return client.operation(f.op(rival + 1))
            assert key == "night/1"
            return client.wait(client.checkpoint(job, NewCheckpoint(), key).id)

        assert "is not running" in when_free(client, job, 500, "night", conduct).error


def test_a_drain_names_each_job_that_stays_and_takes_no_misspelt_node_for_an_empty_one(service):
    node = f"node-{secrets.token_hex(4)}"
    jobs = [f"{node}-{number}" for number in range(2)]
    service.record(
        *(f.joined(place, job=job) for job, place in zip(jobs, (node, f"{node}/pod"), strict=True))
    )
    drained = service.ranksnap("drain", node, "--wait", "1ms", check=False)
    assert [line.split()[::2][:2] for line in drained.stdout.splitlines()] == [[job, "STAYS"] for job in jobs]
    assert (drained.code, f"{node} is not drained" in drained.stderr) == (1, True)
    for arguments in ([f"{node}x"], [node, "--to", f"{node}x"]):
        missed = service.ranksnap("drain", *arguments, check=False)
        assert (missed.code, f"there is no node named {node}x" in missed.stderr) == (1, True)


def test_a_drain_to_another_node_reports_on_pods_that_share_the_drained_one(service):
    node = job = f"node-{secrets.token_hex(4)}"
    service.record(f.joined(f"{node}/pod", job=job), f.joined(f"{node}/other", keeper="k2", job=job))
    service.record(f.left(f"{node}/other", keeper="k2", job=job))
    with service.client() as client:
        report = _Drain(client, node, "spare", 60, dry_run=False)._clear(client.job(job))
    assert (report.result, report.operation.state) == ("stays", "refused")


async def outcome_in_temporal(lab, operation):
    handle = (await Client.connect(lab.state["temporal"])).get_workflow_handle(
        f"{operation.job}/{operation.id}"
    )
    await handle.result()
    return (await handle.describe()).search_attributes["RanksnapOutcome"]


@pytest.mark.full
def test_a_drain_saves_what_it_can_and_ls_counts_what_removed_checkpoints_have_left(lab):
    prefix, client = f"day-{secrets.token_hex(4)}-", api(lab)
    # So that it meets no job of another test's.
    env = {"RANKSNAP_TOKEN": client.create_token(prefix, "operator", Scope(prefix=prefix)).secret}
    bad, good, far = (prefix + name for name in ("bad", "good", "far"))
    holder = "import os, time; held = os.urandom(8 << 20); print('ready', flush=True); time.sleep(600)"
    lab.start(good, {"n1": ["python3", "-c", holder]})
    lab.start(bad, {"n1": ["sh", "-c", "exec 3< /dev/kmsg; echo ready; exec sleep 600"]})
    lab.start(far, {"n2": ["sleep", "600"]})
    for job in (good, bad):
        lab.wait_for_log(job, "ready")

    def drain(*options):
        ended = lab.ranksnap("drain", "n1", *options, "--json", env=env, check=False)
        return ended.code, {job["job"]: job["result"] for job in ended.json["jobs"]}

    first = lab.ranksnap("checkpoint", good, "--json").json
    assert drain("--dry-run", "--to", "n3") == (1, {bad: "stays", good: "checked"})
    tried = next(client.operations(good))
    assert (tried.title, asyncio.run(outcome_in_temporal(lab, tried))) == (
        "migrate (dry run)",
        ["dry_run_succeeded"],
    )
    assert client.job(good).keepers.keys() == {"n1"}
    assert drain() == (1, {bad: "stays", good: "saved"})
    assert [client.job(job).state for job in (bad, good, far)] == ["running", "stopped", "running"]
    for job in (bad, far):
        lab.ranksnap("kill", job)
    assert drain() == (0, {})

    lab.ranksnap("rm", first["id"])
    (last,) = client.checkpoints(good)
    packs = (path for id in (first["id"], last.id) for path in (lab.home / "store/packs" / id).rglob("*"))
    on_disk = sum(path.stat().st_size for path in packs if path.is_file())
    usage = lab.ranksnap("ls", "--json", env=env).json["usage"]
    assert last.stored_bytes < 8 << 20 < on_disk
    assert [use["stored_bytes"] for use in usage["jobs"] + usage["owners"]] == pytest.approx(
        [on_disk] * 2, 0.02
    )
    assert lab.ranksnap("ls", env=env).stdout.splitlines()[-1].split()[:2] == ["root", "1"]
