"""Which pods get one key, from the webhook's patch to the node's digest."""

import copy
import json
import os
from pathlib import PurePosixPath

import pytest

from ranksnap.cli import warm_start
from ranksnap.kubernetes.pods import NodeFolders, hand_down, wrap
from ranksnap.model import warm
from ranksnap.model.errors import BadUsage
from ranksnap.model.warm import Warm, WarmAsk
from tests.cluster import Cluster

FOLDERS = NodeFolders(PurePosixPath("/client"), PurePosixPath("/socket"))
ASKED = {"ranksnap.io/warm-start": "true"}


class Start:
    """A Deployment's pod, as the kubelet would start it. All that differs from pod to pod does."""

    def __init__(self, folder, number):
        name, ip, token = f"model-5d4f-{number}", f"10.0.0.{number}", f"kube-api-access-{number}"
        self.folder, self.image = folder, "sha256:1"
        fields = {"POD_IP": "status.podIP", "INDEX": "metadata.labels['index']"}
        self.container = {
            "name": "main",
            "env": [{"name": n, "valueFrom": {"fieldRef": {"fieldPath": f}}} for n, f in fields.items()],
            "volumeMounts": [
                {"name": "keys", "mountPath": str(folder / "keys")},
                {"name": token, "mountPath": str(folder / "account")},
                {"name": "weights", "mountPath": "/weights"},
            ],
        }
        self.weights = {"name": "weights", "persistentVolumeClaim": {"claimName": "weights"}}
        account = {"name": token, "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}}
        owner = {"kind": "ReplicaSet", "name": "model-5d4f", "controller": True}
        self.metadata = {
            "annotations": dict(ASKED),
            "labels": {"pod-template-hash": "5d4f"},
            "ownerReferences": [owner],
        }
        volumes = [{"name": "keys", "secret": {"secretName": "keys"}}, account, self.weights]
        self.spec = {"containers": [self.container, {"name": "proxy"}], "volumes": volumes}
        self.argv = ["serve", f"--host={ip}"]
        self.env = {
            "HOSTNAME": name,
            "RANKSNAP_POD": name,
            "POD_IP": ip,
            "URL": f"http://{ip}:80",
            "INDEX": "0",
        }
        self.env |= {"NVIDIA_VISIBLE_DEVICES": f"GPU-{number}", "DB_SERVICE_HOST": "db", "PASSWORD": "a"}
        for service in "AB"[:number]:
            link = {
                "SERVICE_HOST": "10.96.0.9",
                "SERVICE_PORT_HTTP": "80",
                "PORT": "tcp://10.96.0.9:80",
                "PORT_80_TCP_PORT": "80",
            }
            self.env |= {f"{service}_{key}": value for key, value in link.items()}
        self.files = {"keys/key": "a", "account/token": name}
        self.version = f"..2026_01_0{number}"

    def revision(self):
        for name, text in self.files.items():
            (stored := (file := self.folder / name).parent / self.version / file.name).parent.mkdir(
                parents=True
            )
            stored.write_text(text)
            file.unlink(missing_ok=True)
            file.symlink_to(stored)
        patch = wrap({"metadata": self.metadata, "spec": self.spec}, "team", FOLDERS)
        assert patch[0]["path"] == "/spec/containers/0/command"
        ask = WarmAsk(**warm_start.read(patch[0]["value"][3].removeprefix("--warm=")))
        assert ask.workload == "Deployment/model"
        return warm.revision(ask, "pod:team", self.image, self.argv, "/", self.env)


def test_pods_of_one_template_have_one_key(tmp_path):
    assert Start(tmp_path, 1).revision() == Start(tmp_path, 2).revision()


CHANGES = {
    "image": lambda start: setattr(start, "image", "sha256:2"),
    "argument": lambda start: start.argv.append("--fast"),
    "variable from a Secret": lambda start: start.env.update(PASSWORD="b"),
    "variable that is named like a Service's": lambda start: start.env.update(DB_SERVICE_HOST="other"),
    "index": lambda start: start.env.update(INDEX="1"),
    "mounted Secret": lambda start: start.files.update({"keys/key": "b"}),
    "volume": lambda start: start.weights["persistentVolumeClaim"].update(claimName="other"),
    "resources": lambda start: start.container.update(resources={"limits": {"cpu": "2"}}),
    "rollout restart": lambda start: start.metadata["annotations"].update(
        {"kubectl.kubernetes.io/restartedAt": "now"}
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_a_warm_process_could_have_taken_in_changes_the_key(tmp_path, change):
    CHANGES[change](second := Start(tmp_path, 2))
    assert Start(tmp_path, 1).revision() != second.revision()


def test_a_workloads_annotation_reaches_its_template_and_leaves_it_again():
    template = {
        "metadata": {"labels": {"app": "a"}, "annotations": {"theirs": "1"}},
        "spec": {"containers": [{"name": "a"}]},
    }
    with_it = {"metadata": {"annotations": ASKED}, "spec": {"template": copy.deepcopy(template)}}
    (patch,) = hand_down(with_it, None, "team", FOLDERS)
    assert patch["value"] == {"labels": {"app": "a"} | ASKED, "annotations": {"theirs": "1"} | ASKED}
    with_it["spec"]["template"]["metadata"] = patch["value"]
    assert hand_down(with_it, with_it, "team", FOLDERS) == [patch]
    assert hand_down(with_it | {"metadata": {}}, with_it, "team", FOLDERS)[0]["value"] == template["metadata"]
    with_it["spec"]["template"]["metadata"]["annotations"]["ranksnap.io/nodes"] = "2"
    with pytest.raises(BadUsage, match=r"Remove ranksnap\.io/nodes"):
        hand_down(with_it, None, "team", FOLDERS)


def test_a_checkpoint_is_outdated_once_its_workload_has_moved_on_or_gone_but_not_at_zero_pods():
    new, old = "1" * 32, "2" * 32
    saved = [
        Warm(workload="Job/a", revision=r, key=str(n) * 32, container="")
        for n, r in enumerate((new, new, old))
    ]
    assert warm.outdated(saved, {new, old}, workload_exists=True) == [False, False, False]
    assert warm.outdated(saved, {old}, workload_exists=True) == [True, True, False]
    assert warm.outdated(saved, set(), workload_exists=True) == [False, False, True]
    assert warm.outdated(saved, set(), workload_exists=False) == [True, True, True]


def test_with_no_agent_the_command_is_started_all_the_same(tmp_path):
    asked = json.dumps({"workload": "Job/a", "spec": "", "identities": [], "files": [], "skipped": []})
    run = ["run", "--job=team.a", f"--warm={asked}", "--", "sh", "-c", "echo cold; exit 7"]
    with Cluster(tmp_path).spawn(*run, env={"RANKSNAP_NODE_DIR": os.fspath(tmp_path)}) as command:
        output, errors = command.communicate()
    assert (command.returncode, output) == (7, "cold\n") and "no agent answers" in errors


def test_a_pod_is_a_replica_only_of_a_job_of_its_namespace():
    metadata = {"labels": {"ranksnap.io/job": "copy"}, "annotations": {"ranksnap.io/from": "other.train"}}
    patch = wrap({"metadata": metadata, "spec": {"containers": [{"name": "a"}]}}, "team", FOLDERS)
    assert patch[0]["value"][2:4] == ["--job=team.copy", "--from=team.other.train"]
