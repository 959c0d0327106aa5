"""Pods with networks of their own, which come back as other pods with other addresses."""

import os

import pytest

from tests.cluster import wait_until
from tests.pods.runtime import Pod

pytestmark = [pytest.mark.root, pytest.mark.full]

SEEN = """
score = open("/proc/self/oom_score_adj").read()
result = [sys.argv[1:], socket.gethostname(), socket.gethostbyname("web"), score]
"""
RECEIVED = "result = int(open('/sys/class/net/eth0/statistics/rx_bytes').read())"
ACCEPT = "door = socket.create_server(('', 9000)); door.settimeout(60)"


def settle(job):
    """A pod answers before its job has joined, and before its restore has measured the bandwidth."""
    wait_until(lambda: (now := job.api.job(job.name)).state == "running" and not now.operation, "an idle job")


def stop(job, *pods):
    settle(job)
    saved = job.do("checkpoint", stop=True)
    assert saved.rehearsed and [pod.exit_code() for pod in pods] == [os.EX_TEMPFAIL] * len(pods)
    for pod in pods:
        pod.delete()
    return saved


def test_a_server_with_no_command_comes_back_in_another_pod_and_is_reached_there(nodes, job):
    first = Pod(nodes[0], "team", "web").start_job(job.label, user=1000)
    seen = first.do(SEEN + "count = 41")
    assert seen == [["of-the-image"], "web", first.address, "900\n"]
    stop(job, first)
    second = Pod(nodes[1], "team", "other").start_job(job.label, user=1000)

    assert second.address != first.address
    assert second.do("count += 1") is None and second.do("result = count", port=8001) == 42
    assert second.do(SEEN) == seen
    assert [(m.node, m.user) for m in job.api.job(job.name).members] == [("n2", "pod:team")]


def test_the_pods_of_one_job_share_a_node_part_and_meet_again_and_find_each_other(nodes, job):
    def start(*where):
        return [
            Pod(nodes[number], "team", f"train-{index}").start_job(
                job.label, {"nodes": "2"}, env={"JOB_COMPLETION_INDEX": str(index)}, args=[str(index)]
            )
            for index, number in enumerate(where)
        ]

    pods = start(0, 0)
    known = pods[0].address
    pods[0].do(ACCEPT)
    pods[1].do(f"link = socket.create_connection(('{known}', 9000))")
    pods[0].do("link = door.accept()[0]")
    assert pods[0].do(RECEIVED) < 1 << 16
    assert job.do("checkpoint").bandwidth.probe.before and pods[0].do(RECEIVED) > 1 << 16
    for where in ((1, 0), (1, 1)):
        pods[1].do("link.sendall(b'in flight')")
        saved = stop(job, *pods)
        assert {step.node for step in saved.steps if step.step == "dump"} == {pod.place for pod in pods}
        pods = start(*where)

        assert [pod.do("result = sys.argv[1:]") for pod in pods] == [["0"], ["1"]]
        assert pods[0].do("result = link.recv(99).decode()") == "in flight"
        for name in (known, "train-0", "train-0.peers"):
            pods[1].do(f"socket.create_connection(('{name}', 9000)).sendall(b'anew')")
            assert pods[0].do("result = door.accept()[0].recv(99).decode()") == "anew"
        settle(job)
    assert job.cluster.ranksnap("verify", job.name, "--map", "n1=n2", "--json").json["rehearsed"]


def test_its_hostname_leads_to_it_in_a_pod_of_another_name_that_has_its_address(nodes, job):
    def start(name):
        nodes[0].give_lowest_address_next()
        return Pod(nodes[0], "team", name).start_job(job.label, read_only=True)

    seen = (first := start("web")).do(SEEN)
    stop(job, first)
    second = start("other")
    assert (second.address, second.do(SEEN)) == (first.address, seen)


def test_a_job_goes_from_its_nodes_network_to_a_pods_and_back(nodes, job):
    first = Pod(nodes[0], "team", "web", host_network=True).start_job(job.label)
    first.do("open('/note', 'w').write('kept')")
    stop(job, first)
    second = Pod(nodes[1], "team", "web").start_job(job.label)
    assert second.do("result = open('/note').read()", port=8001) == "kept"
    stop(job, second)
    third = Pod(nodes[1], "team", "web", host_network=True).start_job(job.label)
    assert third.do("result = open('/note').read()", port=8001) == "kept"


def test_a_job_with_a_network_of_its_own_never_gains_the_nodes(cluster, job):
    def run(*command):
        return cluster.exec("n1", "unshare", "--net", "ranksnap", *command, cwd=cluster.share)

    run("run", "--job", job.name, "--detach", "--", "sleep", "infinity")
    job.do("checkpoint", stop=True)
    assert "had a network of its own" in job.attempt("restore").error
    run("run", "--job", job.name, "--detach", "--restore", "--", "false")
    assert job.do("checkpoint").rehearsed
