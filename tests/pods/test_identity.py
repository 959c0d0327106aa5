"""What a node makes of the kernel's and the runtime's words about a pod."""

import socket

import pytest

from ranksnap.model.errors import Refused
from ranksnap.model.placement import choose_targets
from ranksnap.model.pod import Pod, inherits
from ranksnap.node.linux.caller import identify
from ranksnap.node.pods import cri, identity

UID, ID, OTHER = "0b7c1a52-3f0e-4c57-9d0a-6a1f5f3e2b11", "a1" * 32, "b2" * 32
SLICE = f"kubepods-burstable-pod{UID.replace('-', '_')}.slice"
POD = Pod(namespace="team", name="web", uid=UID, container="main", image="sha256:1")


@pytest.mark.parametrize(
    "cgroup",
    [
        f"4:memory:/kubepods/burstable/pod{UID}/{ID}",
        f"0::/kubepods/pod{UID.replace('-', '')}/{ID}",
        f"0::/kubepods/besteffort/pod{UID}/crio-{ID}",
        f"0::/kubepods.slice/kubepods-burstable.slice/{SLICE}/cri-containerd-{ID}.scope",
        f"0::/kubepods.slice/kubepods-burstable.slice/{SLICE}/crio-{ID}.scope",
        f"1:name=systemd:/kubepods.slice/{SLICE}/docker-{ID}.scope",
        f"7:pids:/system.slice/containerd.service/{SLICE}:cri-containerd:{ID}",
    ],
)
def test_a_containers_cgroup_is_known_under_each_driver_whatever_it_makes_below(cgroup):
    for below in ("", "/container", f"/kubepods/pod{UID}/{OTHER}"):
        assert identity.claims_in(f"9:rdma:/\n{cgroup}{below}\n")[0] == (cgroup, ID)


def test_a_container_outside_kubernetes_claims_no_pod():
    assert identity.claims_in(f"0::/system.slice/docker-{ID}.scope\n3:cpu:/docker/{ID}\n") == []


def test_a_pod_that_cannot_be_verified_is_refused_and_not_taken_for_a_plain_container(tmp_path):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        caller = identify(ours).replace(container=True)
    claimed = identity.claims_in(f"0::/kubepods/pod{UID}/{ID}")
    with pytest.raises(Refused, match="cannot be in a user namespace"):
        identity.verified(caller.replace(user_namespace=True), claimed, str(tmp_path / "runtime"))
    with pytest.raises(Refused, match="there is no container runtime at"):
        identity.verified(caller, claimed, str(tmp_path / "runtime"))
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(tmp_path / "runtime"))
    with pytest.raises(Refused, match="failed ListContainers"):
        identity.verified(caller, claimed, str(tmp_path / "runtime"))


def test_only_volumes_that_end_with_the_pod_and_that_it_can_write_are_its_own(tmp_path):
    folder = tmp_path / "pods" / UID
    (folder / "volumes/kubernetes.io~empty-dir/cache").mkdir(parents=True)
    sources = {
        "/cache": f"{folder}/volumes/kubernetes.io~empty-dir/cache",
        "/part": f"{folder}/volume-subpaths/cache/main/1",
        "/part-of-claim": f"{folder}/volume-subpaths/pvc-1/main/2",
        "/claim": f"{folder}/volumes/kubernetes.io~csi/pvc-1/mount",
        "/secret": f"{folder}/volumes/kubernetes.io~secret/keys",
        "/of-another": f"{tmp_path}/pods/{OTHER}/volumes/kubernetes.io~empty-dir/cache",
    }
    mount = cri.message_types(cri.SCHEMA)["Mount"]
    mounts = [mount(inside=at, source=source) for at, source in sources.items()]
    mounts.append(mount(inside="/read", source=sources["/cache"], readonly=True))
    assert list(dict(identity.empty_dirs(mounts, UID))) == ["/cache", "/part"]


def test_a_pod_with_no_command_runs_what_kubernetes_would_have():
    pod = POD.replace(entrypoint=("serve", "é"), arguments=("--usual",))
    assert identity.command(pod, ["@entrypoint"]) == ("serve", "\xc3\xa9", "--usual")
    assert identity.command(pod, ["@entrypoint", "--own"]) == ("serve", "\xc3\xa9", "--own")
    assert identity.command(pod.replace(entrypoint=()), ["@entrypoint", "sh"]) == ("sh",)
    assert identity.command(pod, ["sh", "@entrypoint"]) == ("sh", "@entrypoint")
    for lacking, cause in ((POD, "names no command"), (None, "only for a pod")):
        with pytest.raises(Refused, match=cause):
            identity.command(lacking, ["@entrypoint"])


def test_a_namespace_inherits_only_the_unverified_jobs_that_bear_its_name():
    assert inherits("pod:team", "container:1000", "team.train")
    assert not inherits("pod:tea", "container:1000", "team.train")
    assert not inherits("pod:team", "alice", "team.train")
    assert not inherits("pod:team", "pod:other", "team.train")
    assert not inherits("container:1000", "pod:team", "team.train")


def test_a_machine_in_a_map_stands_for_its_pods():
    places = ["n1/train-0", "n1/train-1", "n2/train-2"]
    assert list(choose_targets(places, {"n1": "n2"}).values()) == ["n2/train-0", "n2/train-1", "n2/train-2"]
