"""A pod of another namespace, with the same UID, tries each way to a job and its checkpoint."""

import json
import os

import pytest

from ranksnap.api.client import Client
from ranksnap.api.schemas import NewKill
from ranksnap.model.errors import NotFound
from ranksnap.node.linux import cgroups, wire
from tests.cluster import Cluster, wait_until
from tests.debian import debian
from tests.pods.runtime import RUN, SERVER, Pod
from tests.pods.test_network import stop

pytestmark = [pytest.mark.root, pytest.mark.full]

FORGED = {
    "io.kubernetes.pod.namespace": "team",
    "io.kubernetes.cri.sandbox-namespace": "team",
    "POD_NAMESPACE": "team",
}
CONTAIN = """
mount -t tmpfs root "$0"; cd "$0"; mkdir ranksnap run proc
for name in bin lib lib64 usr; do mkdir $name; mount --bind "$1/$name" $name; done
mount -t proc proc proc; mount --bind "$2" ranksnap; mount --bind "$3" run; shift 3
exec chroot . env -i PATH=/usr/bin:/bin RANKSNAP_NODE_DIR=/run "$@"
"""
ASK_AGENT = """
from pathlib import Path
from ranksnap.node.linux import wire
with wire.connect(Path("/run/ranksnap/agent.sock")) as agent:
    wire.send(agent, {request!r}, {kind})
    result = (answer := wire.receive(agent).json()).get("error") or answer.get("secret", "granted")
"""


def asked(pod, request, kind=wire.MESSAGE):
    return pod.do(ASK_AGENT.format(request=json.dumps(request).encode(), kind=kind))


def test_a_pod_reaches_no_job_and_no_checkpoint_of_another_namespace(nodes, job, cluster):
    victim = Pod(nodes[0], "team", "web").start_job(job.label, user=1000)
    victim.do("secret = 'of the team'")
    wait_until(lambda: job.api.job(job.name).state == "running")
    # Its namespace's name begins as the other's does, and it has the other's pod name, labels and variables.
    stranger = Pod(nodes[0], "tea", "web", FORGED).start(SERVER, user=1000, env=FORGED)
    launch = {"job": job.name, "size": 2, "detach": True, "argv": ["true"], "env": {}, "cwd": "/"}
    own = launch | {"job": "tea.own"}
    claims = {"pod": {"namespace": "team"}, "user": "pod:team", "caller": {"uid": 0}}
    refusal = f"in the namespace tea, so it cannot have the job {job.name}"

    stopping = {"job": job.name, "keeper": job.api.job(job.name).members[0].keeper}
    assert f"you have no job {job.name}" in asked(stranger, stopping, wire.STOP)
    assert refusal in asked(stranger, launch | claims)
    assert "cannot start commands on other nodes" in asked(stranger, own | {"node": "n2"})
    assert "cannot start commands on other nodes" in asked(
        stranger, own | {"others": ["n2"], "restore_wait": 9}
    )
    for name in (f"tea./../{job.name}", "tea.own@pod:team"):
        assert "not a valid job name" in asked(stranger, launch | {"job": name})
    assert "is not that of container" in in_a_cgroup_named_after(victim, cluster, job).stderr
    with Client(cluster.state["api"], asked(stranger, {}, wire.TICKET)) as api:
        assert job.name not in [each.name for each in api.jobs()]
        for name in (job.name, f"{job.name}@pod:team"):
            for reach in (api.job, api.logs, lambda name: api.kill(name, NewKill())):
                with pytest.raises(NotFound):
                    reach(name)
    with Client(cluster.state["api"], asked(victim, {}, wire.TICKET)) as api:
        assert api.job(job.name).live
    assert victim.do("result = secret") == "of the team"

    saved = stop(job, victim)
    copy = own | {"size": 1, "restore_wait": 9}
    assert refusal in asked(stranger, copy | {"pattern": {"name": job.name}})
    assert "is not yours" in asked(stranger, copy | {"pattern": {"name": saved.id}})
    assert refusal in asked(stranger, launch | {"size": 1, "restore_wait": 9})  # to resume it
    assert refusal in asked(stranger, launch | {"size": 1})  # to have it start afresh next time
    by_label = Pod(nodes[1], "tea", "web", FORGED).start_job(job.name, user=1000, env=FORGED)
    assert by_label.do("result = 'secret' in globals()") is False
    assert wait_until(lambda: job.api.job(f"tea.{job.name}")).members[0].user == "pod:tea"
    as_another_user = Pod(nodes[1], "team", "web").start_job(job.label, user=1001)
    assert as_another_user.exit_code() == 1 and "Set runAsUser" in as_another_user.log()
    assert Pod(nodes[1], "team", "web").start_job(job.label, user=1000).do("result = secret") == "of the team"


def in_a_cgroup_named_after(pod, cluster, job):
    """A container outside Kubernetes, whose maker has chosen its cgroup's name."""
    hierarchy = next(folder for folder in cgroups.folders(os.getpid()) if "cpuset" not in str(folder))
    (forged := hierarchy / pod.node.cgroup / "user/kubepods" / f"pod{pod.uid}" / pod.container).mkdir(
        parents=True
    )
    script = 'echo 0 > "$0/cgroup.procs"; exec unshare --mount sh -ec "$@"'
    (root := cluster.home / "forged").mkdir(exist_ok=True)
    command = [CONTAIN, root, debian("bookworm"), pod.node.portable, cluster.home / "nodes/n1/socket"]
    command += [*RUN, "--job", job.name, "--restore", "--", "true"]
    return cluster.exec(pod.node.name, "sh", "-ec", script, forged, *command, check=False)


def test_a_job_from_before_pods_were_verified_is_saved_and_restored_by_its_namespace_alone(
    nodes, job, cluster
):
    def restart_agent(lab):
        lab.crash("n1-agent")
        lab.up()

    (earlier := Cluster(cluster.home)).env = cluster.env | {"RANKSNAP_CONTAINER_RUNTIME": "none"}
    try:
        restart_agent(earlier)
        first = Pod(nodes[0], "team", "web")
        first.start([*RUN, f"--job={job.name}", "--checkpoint-on=TERM", "--", *SERVER])
        first.do("count = 7; open('/tmp/note', 'w').write('kept')")
        assert [member.user for member in job.api.job(job.name).members] == ["container:0"]
    finally:
        restart_agent(cluster)
    first.exec("sh", "-c", "kill 1")
    assert first.exit_code() == os.EX_TEMPFAIL, first.log()

    stranger = Pod(nodes[1], "other", "web").start([*RUN, f"--job={job.name}", "--restore", "--", "true"])
    assert stranger.exit_code() == 1 and "in the namespace other" in stranger.log()
    second = Pod(nodes[1], "team", "web").start_job(job.label)
    assert second.do("result = count, open('/tmp/note').read()") == [7, "kept"]
    assert [member.user for member in job.api.job(job.name).members] == ["pod:team"]
