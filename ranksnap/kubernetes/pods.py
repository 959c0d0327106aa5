"""The change that makes a labelled pod's command a part of a job, as a JSON patch.

It only puts words before the command, and appends to lists. So the pod's own variables, `UCX_TLS`
among them, are never read or written.
"""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import PurePosixPath
from typing import Any

from ranksnap.kubernetes import warm_pods
from ranksnap.kubernetes.resources import GROUP, job_name
from ranksnap.model.errors import BadUsage
from ranksnap.model.names import ENTRYPOINT, MAX_NODES, check_name, is_operation_id

JOB_LABEL = f"{GROUP}/job"
_CLIENT = "/ranksnap"
_SOCKET_FOLDER = "/run/ranksnap"
_RUN = [f"{_CLIENT}/bin/ranksnap", "run"]

_NUMBER = r"([0-9]{1,9}(\.[0-9]{1,9})?|\.[0-9]{1,9})"
_TIME = rf"(?=.*[1-9])(?-i:{_NUMBER}|({_NUMBER}(ms|s|m|h|d|w)){{1,4}})", "a length of time, such as 30m"
_SIGNAL = r"(SIG)?(HUP|INT|QUIT|TERM|USR1|USR2)"
_ANNOTATIONS = {
    "container": (r".+", "the name of a container"),
    "nodes": (r"[1-9][0-9]{0,4}", f"a number from 1 to {MAX_NODES}"),
    "restore": (r"true|false", "true or false"),
    "from": (r"[a-z0-9][a-z0-9_.-]*", "the name of a job of this namespace, or a checkpoint's id"),
    "warm-start": (r"true|false", "true or false"),
    "checkpoint-on": (rf"{_SIGNAL}(\s*,\s*{_SIGNAL})*", "signals such as TERM, with commas between"),
    "every": _TIME,
    "wait": _TIME,
    "include": (r"/[^,]+(,\s*/[^,]+)*", "absolute paths, with commas between"),
}

_Json = dict[str, Any]


@dataclass(frozen=True)
class NodeFolders:
    client: PurePosixPath
    """What `ranksnap setup --portable` wrote."""
    socket: PurePosixPath
    """The folder of the agent's socket."""


def wrap(pod: _Json, namespace: str, folders: NodeFolders) -> list[_Json]:
    """Raises `BadUsage` for a pod that would run, but could never be checkpointed."""
    spec, metadata = pod["spec"], pod.get("metadata") or {}
    labels, is_warm = metadata.get("labels") or {}, warm_pods.is_asked_for(metadata)
    if JOB_LABEL not in labels and not is_warm:
        return []
    asked = _annotations(metadata.get("annotations") or {})
    asked.pop("warm-start", None)
    if spec.get("hostUsers") is False:
        raise BadUsage("a job cannot be in a user namespace. Remove hostUsers: false.")
    usual = warm_pods.main_container(pod) if is_warm else None
    index = _choose(spec["containers"], asked.pop("container", usual))
    container, path = spec["containers"][index], f"/spec/containers/{index}"
    places = {
        "ranksnap-client": (folders.client, _CLIENT),
        "ranksnap-agent": (folders.socket, _SOCKET_FOLDER),
    }
    variables: list[_Json] = [{"name": "RANKSNAP_NODE_DIR", "value": _SOCKET_FOLDER}]
    label: list[_Json] = []
    if is_warm:
        _demand_only_warm(labels, asked)
        options = [
            *warm_pods.options(pod, namespace, container, tuple(places)),
            *(f"--wait={t}" for t in asked.values()),
        ]
        variables += [warm_pods.POD_VARIABLE]
        label = [{"op": "add", "path": "/metadata/labels", "value": labels | {warm_pods.WARM: "true"}}]
    else:
        job = job_name(namespace, check_name(labels[JOB_LABEL], f"value for the label {JOB_LABEL}"))
        options = [f"--job={job}", *_options(asked, namespace)]
    command = [*_RUN, *options, "--", *_own_command(container)]
    volumes = [
        {"name": n, "hostPath": {"path": str(at), "type": "Directory"}} for n, (at, _) in places.items()
    ]
    mounts = [{"name": n, "mountPath": inside, "readOnly": True} for n, (_, inside) in places.items()]
    return [
        {"op": "add", "path": f"{path}/command", "value": command},
        *_append(spec, "/spec", "volumes", volumes),
        *_append(container, path, "volumeMounts", mounts),
        *_append(container, path, "env", variables),
        *label,
    ]


def hand_down(workload: _Json, before: _Json | None, namespace: str, folders: NodeFolders) -> list[_Json]:
    """For a Deployment, a StatefulSet or a Job. What would refuse its pods refuses it, in plain sight."""
    metadata = warm_pods.handed_down(workload, before)
    wrap({"metadata": metadata, "spec": workload["spec"]["template"]["spec"]}, namespace, folders)
    return [{"op": "add", "path": "/spec/template/metadata", "value": metadata}]


def _demand_only_warm(labels: dict[str, str], asked: dict[str, str]) -> None:
    if others := [
        *([JOB_LABEL] if JOB_LABEL in labels else []),
        *(f"{GROUP}/{n}" for n in asked if n != "wait"),
    ]:
        raise BadUsage(
            f"with {warm_pods.WARM}, each pod is a job of its own, and saves itself. Remove {others[0]}."
        )


def _annotations(everyones: dict[str, str]) -> dict[str, str]:
    ours = {}
    for key, value in everyones.items():
        prefix, _, name = key.partition("/")
        if prefix != GROUP:
            continue
        if name not in _ANNOTATIONS:
            known = " or ".join(get_close_matches(name, _ANNOTATIONS, 1) or _ANNOTATIONS)
            raise BadUsage(f"there is no annotation {key}. Did you mean {known}?")
        pattern, meaning = _ANNOTATIONS[name]
        ours[name] = value = value.strip()
        fits = len(value) <= (4096 if name == "include" else 63) and re.fullmatch(
            pattern, value, re.IGNORECASE
        )
        if not fits or (name == "nodes" and int(value) > MAX_NODES):
            raise BadUsage(f"the annotation {key} must be {meaning}, not {value[:40]!r}.")
    return ours


def _options(asked: dict[str, str], namespace: str) -> list[str]:
    options = ["--restore"] if asked.pop("restore", "").lower() == "true" else []
    if source := asked.pop("from", None):
        options += [f"--from={source if is_operation_id(source) else job_name(namespace, source)}"]
    if "wait" in asked and not options:
        raise BadUsage(f'the annotation {GROUP}/wait needs {GROUP}/restore: "true", or {GROUP}/from.')
    for name, values in asked.items():
        # The kubelet would expand $(NAME), and turns $$ back into $.
        options += [f"--{name}={value.strip().replace('$', '$$')}" for value in values.split(",")]
    return options


def _choose(containers: list[_Json], wanted: str | None) -> int:
    names = [container["name"] for container in containers]
    if wanted in names:
        return names.index(wanted)
    if wanted is None and len(names) == 1:
        return 0
    raise BadUsage(f"set the annotation {GROUP}/container to the job's container: {' or '.join(names)}.")


def _own_command(container: _Json) -> list[str]:
    """A pod that is a copy of a wrapped one is not wrapped twice."""
    command: list[str] = container.get("command") or []
    if command[: len(_RUN)] == _RUN and "--" in command:
        command = command[command.index("--") + 1 :]
    return command or [ENTRYPOINT]  # only the node can see the image


def _append(owner: _Json, path: str, field: str, items: list[_Json]) -> list[_Json]:
    if not owner.get(field):
        return [{"op": "add", "path": f"{path}/{field}", "value": items}]
    present = {item["name"] for item in owner[field]}
    return [{"op": "add", "path": f"{path}/{field}/-", "value": i} for i in items if i["name"] not in present]
