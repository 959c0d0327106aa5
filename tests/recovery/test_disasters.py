"""A lab loses its services' state, and its job comes back with the right result."""

import asyncio
import shutil
import subprocess
from functools import partial

import asyncpg
import httpx
import pytest

from tests.cluster import wait_until
from tests.exchange import api
from tests.node.steady import Steady


class Job(Steady):
    def __init__(self, cluster):
        super().__init__(cluster)
        self.parts = dict(zip(cluster.nodes, "ab", strict=False))

    def start(self, *options):
        commands = {node: ["python3", self.script, self.folder, part] for node, part in self.parts.items()}
        self.cluster.start(self.name, commands, options)
        self.advance(*self.parts.values())
        return self

    def ranksnap(self, *args, **options):
        return self.cluster.ranksnap(*args, **options)

    def wait_for_the_copy(self):
        tips = self.cluster.home / "store/blobs/log"
        wait_until(lambda: list(tips.glob(f"*/tips/*-{self.api.verify().head}")), "the log's copy")

    def restart_lab(self, *lost):
        self.wait_for_the_copy()
        self.cluster.down()
        for folder in lost:
            shutil.rmtree(self.cluster.home / folder)
        self.api.close()
        self.api = api(self.cluster.up("--nodes", len(self.parts)))

    def assert_not_started_afresh(self):
        run = ["ranksnap", "run", "--job", self.name, "--nodes", len(self.parts), "--restore", "--", "true"]
        refused = self.cluster.exec("n1", *run, check=False)
        assert refused.code != 0 and "ranksnap recover" in refused.stderr, refused

    def finish(self, head=None):
        self.advance(*self.parts.values())
        self.end(0)
        assert self.exit_codes() == [0] * len(self.parts)
        output = "".join(log.text for log in self.api.logs(self.name))
        assert all(self.result(part) in output for part in self.parts.values()), output
        self.ranksnap("audit", "verify", *(["--head", head] if head else []))


@pytest.fixture
def nodes():
    return 2


@pytest.fixture
def job(new_cluster, nodes):
    job = Job(new_cluster(rehearse=False).up("--nodes", nodes))
    yield job
    job.api.close()


@pytest.mark.parametrize(
    ("nodes", "lost"), [(1, "postgres"), pytest.param(2, "postgres temporal", marks=pytest.mark.full)]
)
def test_a_stopped_job_comes_back_from_the_store_and_a_forged_manifest_does_not(job, lost):
    saved = job.start().do("checkpoint", stop=True).id
    job.api.pin(saved, "best")
    lineage, head = job.api.lineage(job.name), job.api.verify().head
    job.restart_lab(*lost.split())
    forged, records = "op-0123456789abcdef", job.cluster.home / "store/checkpoints"
    manifest = shutil.copytree(records / saved, records / forged) / "commit/manifest.json"
    manifest.write_text(manifest.read_text().replace(saved, forged))

    job.assert_not_started_afresh()
    token = {"Authorization": f"Bearer {job.cluster.state['token']}"}
    metrics = partial(httpx.get, f"{job.cluster.state['api']}/metrics", headers=token, trust_env=False)
    wait_until(lambda: "\nranksnap_ledger_behind 1" in metrics().text, "the server to notice")
    assert "ranksnap recover" in job.ranksnap("restore", job.name, check=False).stderr
    seen = job.ranksnap("recover", check=False)
    assert saved in seen.stdout and "Nothing was changed" in seen.stdout and not list(job.api.checkpoints())
    done = job.ranksnap("recover", "--yes", check=False)
    assert done.code == 1 and f"refused {forged}" in done.stderr and "forged" in done.stderr, done
    assert [(found.id, found.pin.label) for found in job.api.checkpoints()] == [(saved, "best")]
    assert job.api.lineage(job.name) == lineage
    job.ranksnap("recover", "--yes", "--ignore", forged)
    job.do("restore")
    job.finish(head)


@pytest.mark.full
def test_an_old_backup_that_has_taken_new_events_is_mended_under_a_running_job(job):
    services, data = job.cluster.services, job.cluster.home / "postgres"
    first = job.start().do("checkpoint").id
    services.stop("postgres")
    subprocess.run(["cp", "-a", data, backup := data.with_name("backup")], check=True)
    services.start("postgres")
    moved = job.do("migrate", node_map={"n1": "n2", "n2": "n1"}).id
    job.api.remove_checkpoint(first)
    last, keepers, head = job.do("checkpoint").id, job.api.job(job.name).keepers, job.api.verify().head
    job.wait_for_the_copy()

    services.stop("postgres")  # under a server that goes on running
    shutil.rmtree(data)
    backup.rename(data)
    services.start("postgres")
    since = job.api.create_token("since", "reader")
    job.assert_not_started_afresh()
    assert "Nothing was removed" in job.ranksnap("rm", first, check=False).stderr
    result = job.ranksnap("recover", "--yes", "--json").json
    assert [found["name"] for found in result["jobs"]] == [job.name]
    assert [found.id for found in job.api.checkpoints()] == [last, moved]
    assert job.api.job(job.name).keepers == keepers
    job.ranksnap("ls", env={"RANKSNAP_TOKEN": since.secret})
    job.do("checkpoint", stop=True)
    job.do("restore")
    job.finish(head)


@pytest.mark.full
def test_a_running_job_outlives_the_loss_of_both_services_and_of_the_logs_copy(job):
    cluster = job.start("--every", "1h").cluster
    job.do("migrate", node_map={"n1": "n2", "n2": "n1"})
    job.do("checkpoint")
    keepers = job.api.job(job.name).keepers
    cluster.services.stop("server", "temporal", "postgres")
    for folder in ("postgres", "temporal", "store/blobs/log"):
        shutil.rmtree(cluster.home / folder)
    cluster.up()
    job.assert_not_started_afresh()
    wait_until(
        lambda: [found.nodes for found in job.api.preview_recovery().jobs] == [("n1", "n2")], timeout=180
    )
    assert len(job.api.recover().checkpoints) == 2 and job.api.job(job.name).keepers == keepers
    job.do("checkpoint", stop=True)  # by keepers that have seen higher positions than this log has
    job.do("restore")
    job.finish()


@pytest.mark.full
def test_a_schedule_that_temporal_lost_is_made_again(job):
    cluster = job.start("--every", "3s").cluster
    wait_until(lambda: list(job.api.checkpoints()), "a turn")
    cluster.services.stop("temporal")
    shutil.rmtree(cluster.home / "temporal")
    cluster.up()
    wait_until(lambda: not job.api.job(job.name).operation, "the last turn to be closed")
    before = job.api.job(job.name).checkpoint
    assert f"Schedules of --every: {job.name}" in job.ranksnap("recover", "--yes").stdout
    before = {before, job.api.job(job.name).checkpoint}
    wait_until(lambda: job.api.job(job.name).checkpoint not in before, "another turn", 180)
    job.finish()


@pytest.mark.full
async def test_a_server_that_is_killed_in_mid_recovery_loses_nothing(job):
    job.start().do("checkpoint", stop=True)
    head = job.api.verify().head
    job.restart_lab("postgres")
    job.api.create_token("since", "reader")
    sql = await asyncpg.connect(job.cluster.services.endpoints.database)
    await sql.execute("""
        CREATE FUNCTION halt() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN PERFORM pg_advisory_xact_lock(hashtext(NEW.type)); RETURN NEW; END $$;
        CREATE TRIGGER halt BEFORE INSERT ON events FOR EACH ROW EXECUTE FUNCTION halt()
    """)
    for event in ("checkpoint_committed", "recovery_finished"):
        await sql.execute("SELECT pg_advisory_lock(hashtext($1))", event)
        with job.cluster.spawn("recover", "--yes") as command:
            while not await sql.fetchval(
                "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
            ):
                assert command.poll() is None, command.stderr.read()
                await asyncio.sleep(0.05)
            job.cluster.crash("server")
            assert command.wait() == 3 and "again" in command.stderr.read()
        await sql.execute("SELECT pg_advisory_unlock_all()")
        job.cluster.services.start("server")
        job.assert_not_started_afresh()
    await sql.close()
    job.ranksnap("recover", "--yes")
    job.do("restore")
    job.finish(head)
