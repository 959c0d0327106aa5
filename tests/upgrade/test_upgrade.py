"""The release is upgraded in place while its jobs run, by the steps of docs/install.md."""

import asyncio
import gzip
import signal
import sys

import pytest
from temporalio.client import Client

from tests.cluster import wait_until
from tests.exchange import JOBS, Exchange, LabJob, api
from tests.gpu.ranks import Progress
from tests.upgrade.installation import CHECKOUT, SCRIPTS, Installation
from tests.workflows.record_histories import HISTORIES

pytestmark = [pytest.mark.root, pytest.mark.full, pytest.mark.long]

GPU_ROUND = ["lock", "checkpoint", "restore", "unlock"]


@pytest.fixture
def site(tmp_path_factory):
    installation = Installation(tmp_path_factory.mktemp("upgrade"))
    installation.install_release()
    yield installation
    installation.gpu.clear()
    installation.down()


class GpuJob(LabJob):
    """One rank that checks its GPU memory at every step. The fake driver knows it by `rank`."""

    def __init__(self, site, rank):
        super().__init__(site)
        self.rank = rank
        command = [sys.executable, JOBS / "gpu_rank.py", self.folder, "--megabytes", 1]
        environment = site.gpu.job_environment | {"RANK": str(rank)}
        site.ranksnap("run", "--job", self.name, "--detach", "--", *command, env=environment)
        self.advance()

    def advance(self):
        Progress(self.folder).advance(self.rank, lambda: False)

    def gpu_calls(self):
        return self.cluster.gpu.calls(self.rank)

    def checkpoint(self, **options):
        """Takes it through the driver, and sees it go on."""
        before = self.gpu_calls()
        saved = self.do("checkpoint", **options)
        assert self.gpu_calls() == before + GPU_ROUND
        self.advance()
        return saved

    def finish(self):
        self.advance()
        (self.folder / "stop").touch()
        assert self.exit_codes() == [0], self.output()


class Attached(LabJob):
    """A job whose `run` stays. It exits with 7 once it is told to end."""

    def __init__(self, site, *options):
        super().__init__(site)
        script = "echo started; until [ -e end ]; do sleep 0.2; done; echo ended; exit 7"
        self.run = site.spawn("run", "--job", self.name, *options, "--", "sh", "-c", script, cwd=self.folder)
        assert self.run.stdout.readline() == "started\n", self.run.stderr.read()

    def result(self):
        output, _ = self.run.communicate(timeout=120)
        return self.run.returncode, output


def keepers(job):
    return [job.cluster.keeper(member.keeper) for member in job.api.job(job.name).live]


def on_temporal(site, action):
    async def connected():
        return await action(await Client.connect(site.services.endpoints.temporal))

    return asyncio.run(connected())


def take_a_turn(site, job):
    """Has the one schedule fire now, and waits until its checkpoint is stored and the turn is over."""

    async def trigger(temporal):
        async for entry in await temporal.list_schedules():
            if not (
                await (schedule := temporal.get_schedule_handle(entry.id)).describe()
            ).info.running_actions:
                await schedule.trigger()
                return True
        return False

    earlier = {operation.id for operation in job.api.operations(job.name)}
    wait_until(lambda: on_temporal(site, trigger), "an idle schedule")
    (turn,) = wait_until(
        lambda: {o.id for o in job.api.operations(job.name)} - earlier, "the schedule's turn"
    )
    assert (ended := job.outcome(turn)).state == "succeeded", ended.error


def save_histories(site, prefix):
    """Of every workflow so far, open or not. Returns the files."""

    async def save(temporal):
        async for entry in temporal.list_workflows():
            history = await temporal.get_workflow_handle(entry.id, run_id=entry.run_id).fetch_history()
            file = site.folder / f"{prefix}-{entry.workflow_type}-{entry.run_id}.json.gz"
            file.write_bytes(gzip.compress(history.to_json().encode()))

    on_temporal(site, save)
    return sorted(site.folder.glob(f"{prefix}-*.json.gz"))


def replay(site, files):
    assert site.script("replay.py", CHECKOUT, *files).split() == [file.name for file in files]


def use_public_names(site, job):
    site.script("public_names.py", site.state["api"], site.state["token"], job)


def replace_files(site, bundle):
    """Upgrades the package and the tools under the running processes. No public name may go."""
    keeper_source = site.packages / "ranksnap/node/keeper.py"
    libraries = {file: file.read_bytes() for file in site.tools.glob("preload/*.so")}
    promised = set(site.script("surface.py").splitlines())
    methods = {line.split()[0].partition(":Client.")[2] for line in promised} - {"", "__init__"}
    script = (SCRIPTS / "public_names.py").read_text()
    assert methods and [method for method in methods if f".{method}(" not in script] == []
    assert keeper_source.exists()

    site.upgrade(bundle)

    assert not keeper_source.exists()
    assert libraries and all(file.read_bytes() != old for file, old in libraries.items())
    classes = [line for line in promised if " " not in line and "." not in line.partition(":")[2]]
    assert promised - set(site.script("surface.py", *classes).splitlines()) == set()


def replace_server_in_mid_checkpoint(site, job):
    """The release's server begins the workflow, and the new one ends it."""
    site.gpu.inject("checkpoint", job.rank, "hang")
    operation = job.begin("checkpoint")
    wait_until(lambda: job.gpu_calls()[-1] == "checkpoint", "the call that hangs")
    site.restart("server")
    assert job.api.operation(operation).state == "running"
    site.gpu.clear()
    assert (ended := job.outcome(operation)).state == "succeeded", ended.error
    job.advance()


def start_jobs_under_the_old_agent(site, old_fork_server):
    """Its fork server starts the new init. Once that has died, it starts the new keeper too."""
    with_new_init = GpuJob(site, rank=2)
    assert keepers(with_new_init)[0].parent() == old_fork_server
    with_new_init.checkpoint()
    with_new_init.do("kill")
    with_new_init.do("restore")
    with_new_init.finish()

    old_fork_server.kill()
    old_fork_server.wait(60)
    with_new_keeper = GpuJob(site, rank=3)
    assert keepers(with_new_keeper)[0].parent() == site.fork_server() != old_fork_server
    with_new_keeper.checkpoint()
    with_new_keeper.finish()


def roll_back(site, job):
    before = job.gpu_calls()
    site.gpu.inject("checkpoint", job.rank, "fail")
    failed = job.attempt("checkpoint", stop=True)
    site.gpu.clear()
    assert failed.state == "rolled_back" and "GPU checkpoint" in failed.error, failed
    assert job.gpu_calls() == [*before, "lock", "checkpoint", "unlock"]
    job.advance()


@pytest.mark.timeout(1500)  # it compiles the tools
def test_jobs_checkpoints_and_scripts_of_the_release_outlive_an_upgrade(site):
    site.state = site.ranksnap("up", "--json").json
    running, stored = GpuJob(site, rank=0), GpuJob(site, rank=1)
    periodic, preemptible = Attached(site, "--every", "1d"), Attached(site, "--checkpoint-on", "USR1")
    running.checkpoint()
    stored.do("checkpoint", stop=True)
    take_a_turn(site, periodic)
    use_public_names(site, "before")
    head = running.api.verify().head
    old_keepers, old_fork_server = keepers(running), site.fork_server()
    old_histories = save_histories(site, "release")
    assert {"checkpoint", "restore", "migrate", "kill", "periodic", "node"} <= {
        file.name.split("-")[1] for file in old_histories
    }

    replace_files(site, None)
    replace_server_in_mid_checkpoint(site, running)
    start_jobs_under_the_old_agent(site, old_fork_server)
    site.restart("agent")

    roll_back(site, running)
    running.checkpoint()
    assert keepers(running) == old_keepers
    running.do("checkpoint", stop=True)
    running.do("restore")
    running.checkpoint()  # by a new keeper, with the release's libraries in the rank
    running.finish()

    stored.do("restore")
    stored.finish()

    take_a_turn(site, periodic)
    (periodic.folder / "end").touch()
    assert periodic.result() == (7, "ended\n")
    preemptible.run.send_signal(signal.SIGUSR1)
    assert preemptible.result() == (75, "")

    assert site.ranksnap("audit", "verify", "--head", head, "--json").json["intact"]
    use_public_names(site, "after")
    with api(site) as client:  # ends the workflow that the release's agent began
        client.forget_node(client.nodes()[0].node)
    replay(site, [*sorted(HISTORIES.iterdir()), *old_histories])


def test_a_job_is_saved_and_moved_while_its_nodes_are_upgraded_one_by_one(site, tools):
    job = Exchange(site.up("--nodes", 2)).start()
    stored = job.do("checkpoint")
    old_keepers = keepers(job)

    replace_files(site, tools)
    for name in ("server", "n1-agent"):
        site.restart(name, "lab")
        job.do("checkpoint")
        job.advance()
    assert keepers(job) == old_keepers

    # n2's agent and fork server are still the release's, so the job then has a keeper of each kind.
    job.do("migrate", node_map={"n1": "n2", "n2": "n1"})
    job.advance()
    site.restart("n2-agent", "lab")
    job.do("checkpoint")
    job.do("kill")
    job.do("restore", checkpoint=stored.id)
    job.advance()
    job.finish()
    assert job.api.verify().intact
    replay(site, save_histories(site, "mixed"))
