"""On real kubelets. The tests share one lab, and the last one takes it down."""

import os
import re
import secrets
import socket
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from ranksnap.lab.daemon import Daemon
from ranksnap.lab.kubernetes.images import REPOSITORY
from ranksnap.lab.network import HUB_ADDRESS
from ranksnap.node.linux import cgroups
from ranksnap.toolchain import apt
from ranksnap.toolchain.commands import run
from tests.cluster import Cluster, wait_until
from tests.kubernetes import model
from tests.kubernetes.control_plane import CHART, NAMESPACE, example
from tests.kubernetes.kubelets import PATIENCE, SETTINGS, Counter, Kubelets, outlives_the_agents_pod
from tests.lab.leftovers import Leftovers

pytestmark = [pytest.mark.root, pytest.mark.long, pytest.mark.timeout(1500)]

KEPT = os.environ.get("RANKSNAP_TEST_KUBERNETES_LAB")
_CHANGING = re.compile(r"ns_last_pid|random/|binfmt_misc|/(conf|neigh)/(?!all/|default/)|stat_refresh")
API = f"http://ranksnap-server.{NAMESPACE}.svc:7480"
_CAP_SYS_MODULE = 1 << 16


def settings_of_the_machine():
    """But for those that any process changes, or that the jobs of other tests bring with them."""
    found = {}
    for file in Path("/proc/sys").rglob("*"):
        with suppress(OSError):
            if not _CHANGING.search(str(file)) and file.stat().st_mode & 0o200:
                found[str(file)] = file.read_text()
    for group in cgroups.folders(os.getpid()):
        for name in ("cgroup.subtree_control", "cgroup.clone_children", "cpu.shares", "cpuset.cpus"):
            with suppress(FileNotFoundError):
                found[str(group / name)] = (group / name).read_text()
        found[f"{group}/kubepods"] = (group / "kubepods").exists()
    tables = run("nft", "list", "tables").splitlines()
    found["firewall"] = [table for table in tables if not re.search("ranksnap|CRIU", table)]
    found["links and routes"] = (socket.if_nameindex(), Path("/proc/net/route").read_text())
    return found


def changed_since(before):
    """A module that the kernel has loaded by itself adds sysctls, which is no change."""
    now = settings_of_the_machine()
    return {name: (was, now.get(name)) for name, was in before.items() if now.get(name) != was}


@pytest.fixture(scope="module")
def machine_before(tools):
    apt.install(["nftables"], print)
    return settings_of_the_machine()


@pytest.fixture(scope="module")
def kubelets(tmp_path_factory, tools, machine_before):
    lab = Cluster(KEPT or tmp_path_factory.mktemp("kubelets"), tools=tools, **SETTINGS)
    try:
        lab.state = lab.ranksnap("lab", "up", "--kubernetes", "--json", timeout=1400).json
        with closing(Kubelets(lab)) as kubelets:
            yield kubelets
    finally:
        if not KEPT:
            lab.down()


@pytest.fixture
def team(kubelets):
    with kubelets.team() as name:
        yield name


def test_a_two_pod_job_goes_through_a_drain_and_ends_with_the_right_result(kubelets, team):
    kubelets.apply(team, "job.yaml")
    before = kubelets.ready(team, "ranksnap.io/job=train", 2)
    assert {pod["spec"]["nodeName"] for pod in before} == {"n1", "n2"}
    assert "started" in kubelets.wait_for_log(before[0], "step 20")
    try:
        kubelets.kubectl(team, "drain", "n2", "--ignore-daemonsets", "--force", f"--timeout={PATIENCE}s")
        after = kubelets.ready(team, "ranksnap.io/job=train", 2, other_than=before)
    finally:
        kubelets.kubectl(team, "uncordon", "n2")
    assert [pod["spec"]["nodeName"] for pod in after] == ["n1", "n1"]
    assert not {pod["status"]["podIP"] for pod in before} & {pod["status"]["podIP"] for pod in after}
    assert "step 20\n" not in kubelets.wait_for_log(after[0], "step ")

    kubelets.kubectl(team, "exec", after[0]["metadata"]["name"], "--", "touch", "/tmp/enough")
    results = set()
    for code, log in map(kubelets.ended, after):
        assert code == 0 and "started" not in log, log
        results |= set(re.findall(r"the first (\d+) squares add up to (\d+)", log))
    ((steps, total),) = results
    assert int(total) == sum(n * n for n in range(int(steps) + 1))
    kubelets.kubectl(team, "wait", "job/train", "--for=condition=Complete", f"--timeout={PATIENCE}s")
    assert not kubelets.get(f"/apis/batch/v1/namespaces/{team}/jobs/train")["status"].get("failed")


@pytest.mark.full
def test_a_deployment_is_scaled_from_one_to_four_and_its_new_pods_are_restored_warm(kubelets, team):
    model.build(kubelets)
    deployment = model.Model(kubelets, team)
    (first,) = deployment.ready(1)
    start = kubelets.ask(first, model.PORT, "/")["start"]
    deployment.saved(first)
    deployment.scale(4)
    later = deployment.ready(3, other_than=[first])
    for number, pod in enumerate([first, *later]):
        assert model.is_right(kubelets.ask(pod, model.PORT, f"/{number}"), start, number)
    wait_until(lambda: all("WarmStart" in kubelets.reasons(pod) for pod in later), "the pods' events")
    assert len([c for c in kubelets.ranksnap.checkpoints() if c.job.startswith(f"{team}.")]) == 1

    with kubelets.team() as other:  # the same image, command and variables
        (theirs,) = model.Model(kubelets, other).ready(1)
        assert kubelets.ask(theirs, model.PORT, "/")["start"] != start


@pytest.mark.full
def test_a_resource_shows_how_it_stands_in_columns_and_events(kubelets, team):
    job = Counter(kubelets, team, "n2", "train", {"restore": "true"})
    start = job.advance()
    refused = kubelets.begin(team, "Checkpoint", job="other")
    saved = kubelets.create(*example("checkpoint.yaml"), team)
    id = kubelets.outcome(saved)["checkpoint"]
    wait_until(lambda: {"Started", "Succeeded"} <= kubelets.reasons(saved), "the events")
    (event,) = wait_until(lambda: kubelets.events(team, refused), "the refusal's event")
    assert (event["type"], event["reason"]) == ("Warning", "NotFound") and f"{team}.other" in event["message"]
    table = kubelets.kubectl(team, "get", "checkpoints", "--output=wide")
    assert re.search(rf"before-upgrade +train +Succeeded +\S+ +{id} +\d\S* .* {id} succeeded", table), table
    assert kubelets.ended(job.pod)[0] == 75
    assert Counter(kubelets, team, "n1", "train", {"restore": "true"}).advance() == start


@pytest.mark.full
def test_a_restore_resource_starts_a_replica_of_a_job_on_a_node_under_its_namespaces_name(kubelets, team):
    """Its TCP lock stands beside kube-proxy's table, which an older libnftables cannot even read."""
    lab, serve = kubelets.lab, ("python3", "-m", "http.server", "8100")
    lab.exec("n1", "ranksnap", "run", "--job", f"{team}.serve", "--detach", "--", *serve, cwd=lab.share)

    def answers(node, port):
        fetch = f"import urllib.request as r; r.urlopen('http://127.0.0.1:{port}')"
        return lab.exec(node, "python3", "-c", fetch, check=False).code == 0

    wait_until(lambda: answers("n1", 8100), "the server")
    kubelets.do(team, "Checkpoint", job="serve")
    spec = {"job": "serve", "nodeMap": {"n1": "n2"}, "ports": {"8100": 8102}, "share": [str(lab.share)]}
    (document,) = example("restore.yaml")
    assert "give its name in `as`" in kubelets.post(document | {"spec": spec}, team).text
    kubelets.do(team, "Restore", **spec, **{"as": "copy"})
    assert answers("n1", 8100) and answers("n2", 8102)
    assert re.search(r" serve +copy +Succeeded ", kubelets.kubectl(team, "get", "restores"))
    for name in ("serve", "copy"):
        lab.ranksnap("kill", f"{team}.{name}")


@pytest.mark.full
def test_no_way_leads_from_one_namespace_to_the_jobs_and_checkpoints_of_another(kubelets, team):
    """Every pod here has the same UID and the same image."""
    theirs, job = f"{team}.counter", Counter(kubelets, team, "n2")
    start, saved = job.advance(), kubelets.do(team, "Checkpoint", job="counter")["checkpoint"]
    stopped = Counter(kubelets, team, "n2", "stopped")
    secret = stopped.advance()
    kubelets.do(team, "Checkpoint", job="stopped", stop=True)
    kubelets.lab.exec("n1", "ranksnap", "run", "--job", theirs, "--detach", "--", "sleep", "600")
    kubelets.do(team, "Checkpoint", job="counter", dryRun=True)  # a node's user cannot take the name away
    kubelets.lab.ranksnap("kill", f"{theirs}@root")
    operations = [*kubelets.ranksnap.operations(f"{theirs}@pod:{team}")]

    with kubelets.team() as other:
        own = Counter(kubelets, other, "n2", "own")
        own.advance()
        for name in ("stopped", f"{team}.stopped"):
            assert Counter(kubelets, other, "n2", name, {"restore": "true"}).advance() != secret
        for number, source in enumerate((theirs, "counter")):
            assert Counter(kubelets, other, "n2", f"from-{number}", {"from": source}).advance() != start

        for kind, spec in (
            ("Checkpoint", {"job": "counter", "stop": True}),
            ("Checkpoint", {"job": theirs, "stop": True}),
            ("Restore", {"job": "own", "checkpoint": saved}),
            ("Restore", {"job": "own", "checkpoint": saved, "as": "copy"}),
            ("Restore", {"job": "none", "checkpoint": saved, "as": "copy"}),
            ("Restore", {"job": theirs, "as": "copy"}),
        ):
            status = kubelets.outcome(kubelets.begin(other, kind, **spec))
            assert status["phase"] == "Refused" and "operation" not in status, status
            assert team not in status["message"].replace(f"{other}.{theirs}", "")
        for name in (f"{theirs}@pod:{team}", f"../{theirs}"):
            (document,) = example("checkpoint.yaml")
            assert kubelets.post(document | {"spec": {"job": name}}, other).status_code == 422

        def inside(*arguments):
            """With every variable and name that might be taken for the other namespace's."""
            forged = (
                f"POD_NAMESPACE={team}",
                f"HOSTNAME={job.pod['metadata']['name']}",
                f"RANKSNAP_API={API}",
            )
            command = ("env", *forged, "/ranksnap/bin/ranksnap", *arguments)
            script = ("sh", "-c", '"$@" 2>&1; echo "exit $?"', "sh", *command)
            return kubelets.kubectl(other, "exec", own.pod["metadata"]["name"], "--", *script)

        listed = inside("ls")
        assert f"{other}.own" in listed and theirs not in listed
        for refused in (
            ("run", "--job", theirs, "--nodes", "2", "--", "true"),
            ("run", "--job", f"{team}.stopped", "--restore", "--", "true"),
            ("run", "--job", f"{team}.new", "--", "true"),
        ):
            assert f"cannot have the job {refused[2]}" in inside(*refused)
        for number, source in enumerate((theirs, f"{theirs}@pod:{team}", saved)):
            said = inside("run", "--job", f"{other}.copy-{number}", "--from", source, "--", "echo", "afresh")
            assert "\nafresh\n" in f"\n{said}" or not said.endswith("exit 0\n"), said
        for refused in (
            ("logs", f"{theirs}@pod:{team}"),
            ("show", saved),
            ("checkpoint", theirs, "--stop"),
            ("kill", theirs),
            ("restore", saved, "--as", f"{other}.copy"),
            ("rm", saved),
        ):
            assert re.search(r"no (job|checkpoint|operation).*exit [1-9]", said := inside(*refused), re.S), (
                said
            )
        assert not [j.name for j in kubelets.ranksnap.jobs() if j.name.startswith(f"{other}.") and j.source]
    assert job.advance() == start
    assert [*kubelets.ranksnap.operations(f"{theirs}@pod:{team}")] == operations


@pytest.mark.full
def test_while_a_node_has_no_agent_its_pods_wait_to_start_and_to_be_saved(kubelets, team):
    asked = {"restore": "true", "checkpoint-on": "TERM"}
    spec = {"tolerations": [{"key": "no-agent", "operator": "Exists"}], "terminationGracePeriodSeconds": 900}
    leaving = Counter(kubelets, team, "n2", "leaving", asked, **spec)
    start, agent = leaving.advance(), kubelets.agent("n2")
    kubelets.kubectl(team, "taint", "node", "n2", "no-agent:NoExecute")
    try:
        kubelets.delete(agent)
        coming = Counter(kubelets, team, "n2", "coming", **spec)
        kubelets.delete(leaving.pod, wait=False)
        kubelets.wait_for_log(coming.pod, "waits for this node's agent, to start")
        kubelets.wait_for_log(leaving.pod, "waits for this node's agent, to be saved")
    finally:
        kubelets.kubectl(team, "taint", "node", "n2", "no-agent-")
    coming.advance()
    kubelets.delete(leaving.pod)
    assert Counter(kubelets, team, "n1", "leaving", asked).advance() == start


@pytest.mark.full
def test_helm_upgrade_keeps_jobs_running_and_nodes_remove_the_old_release_once_it_is_unused(kubelets, team):
    def releases(node):
        return set(os.listdir(kubelets.lab.home / "kubernetes" / node / "lib/ranksnap/releases"))

    job = Counter(kubelets, team, "n2", annotations={"restore": "true"})
    start, new = job.advance(), f"next-{secrets.token_hex(3)}"
    kubelets.build(f"{REPOSITORY}:{new}", "ranksnap", {"opt/ranksnap/release": new})
    options = ("--reuse-values", f"--set=image.tag={new},agent.sweepSeconds=1", "--wait", "--timeout=10m")
    kubelets.helm("upgrade", "ranksnap", CHART, *options)
    kubelets.kubectl(NAMESPACE, "rollout", "status", "daemonset/ranksnap-agent", f"--timeout={PATIENCE}s")
    assert job.advance() == start
    wait_until(lambda: releases("n1") == {new}, "the end of the release that n1 does not use", PATIENCE)
    kubelets.do(team, "Checkpoint", job="counter")
    assert len(releases("n2")) == 2

    kubelets.do(team, "Checkpoint", job="counter", stop=True)
    assert Counter(kubelets, team, "n2", annotations={"restore": "true"}).advance() == start
    wait_until(lambda: releases("n2") == {new}, "the end of the release that the job used", PATIENCE)


@pytest.mark.full
def test_the_agents_pod_is_deleted_in_mid_checkpoint_and_the_job_goes_on(kubelets, team):
    outlives_the_agents_pod(kubelets, team, "n2")


@pytest.mark.full
def test_the_agent_can_open_an_object_store_on_a_node_that_lacks_the_images_authorities(kubelets):
    lab = kubelets.lab
    assert lab.exec("n1", "test", "-e", "/etc/ssl/certs/ca-certificates.crt", check=False).code == 1
    on_node = psutil.Process(lab.state["nodes"][0]["pid"]).children(recursive=True)
    agent = next(each for each in on_node if each.name() == "ld.so" and each.cmdline()[-1:] == ["agent"])
    trusted = agent.environ()["SSL_CERT_FILE"]
    ours = ("AWS_ENDPOINT_URL=http://127.0.0.1:1", "AWS_ACCESS_KEY_ID=a", "AWS_SECRET_ACCESS_KEY=b")
    opening = "from ranksnap.storage import Store; Store('s3://bucket')"
    lab.exec("n1", "env", f"SSL_CERT_FILE={trusted}", *ours, "python", "-c", opening)


def test_the_lab_reaches_nothing_outside_changes_no_setting_and_leaves_nothing(kubelets, machine_before):
    lab = kubelets.lab
    hub = ["nsenter", f"--target={Daemon(lab.home, 'hub').pid}", "--net"]
    links = re.findall(r"^\d+: ([^:@]+)", run(*hub, "ip", "-oneline", "link", "show", "up"), re.MULTILINE)
    assert sorted(links) == ["lab", "lo", "n1", "n2"]
    assert all(route.startswith("10.7") for route in run(*hub, "ip", "route").splitlines())
    with socket.create_server(("127.0.0.1", 0)) as ours:
        connect = f"import socket; socket.create_connection(('{HUB_ADDRESS}', {ours.getsockname()[1]}))"
        assert "ConnectionRefusedError" in lab.exec("n1", "python3", "-c", connect, check=False).stderr

    writable = "find /proc/sys /sys/module /sys/kernel -path /proc/sys/net -prune -o -type f -writable -print"
    assert lab.exec("n1", "sh", "-c", writable, check=False).stdout == ""
    inits = [node["pid"] for node in lab.state["nodes"]]
    bounds = re.search(r"CapBnd:\s*(\w+)", Path(f"/proc/{inits[0]}/status").read_text())[1]
    assert not int(bounds, 16) & _CAP_SYS_MODULE
    assert changed_since(machine_before) == {}

    if KEPT:
        return
    groups = [Path(line) for file in lab.home.glob("run/*.cgroups") for line in file.read_text().splitlines()]
    started = Leftovers(int(file.read_text().split()[0]) for file in lab.home.glob("run/*.pid"))
    assert {"kubelet", "containerd", "kube-apiserver", "coredns"} <= set(started.names())
    assert groups and all(group.exists() for group in groups)
    lab.down()
    assert started.names() == []
    assert [group for group in groups if group.exists()] == []
    assert not (lab.home / "kubernetes").exists()
    assert str(lab.home) not in Path("/proc/self/mountinfo").read_text()
    assert changed_since(machine_before) == {}
