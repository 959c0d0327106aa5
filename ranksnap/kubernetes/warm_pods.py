"""What the annotation `ranksnap.io/warm-start` does to a workload, and to each of its pods."""

import json
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from ranksnap.kubernetes.resources import GROUP, job_name
from ranksnap.model import warm
from ranksnap.model.errors import BadUsage

WARM = f"{GROUP}/warm-start"
"""The annotation, and the label by which the controller finds the pods."""
POD_VARIABLE = {"name": "RANKSNAP_POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
_HANDED_DOWN = (WARM, f"{GROUP}/container", f"{GROUP}/wait")
_RESTARTED = "kubectl.kubernetes.io/restartedAt"
_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
_IDENTITIES = (
    *("metadata.name", "metadata.uid", "spec.nodeName"),
    *("status.podIP", "status.podIPs", "status.hostIP", "status.hostIPs"),
)
_OF_POD = ("securityContext", "serviceAccountName", "hostNetwork", "runtimeClassName", "resourceClaims")
_OF_CONTAINER = ("resources", "securityContext")
_OF_INIT_CONTAINER = ("name", "image", "command", "args", "env", "envFrom")

_Json = dict[str, Any]


def is_asked_for(metadata: _Json) -> bool:
    value = (metadata.get("annotations") or {}).get(WARM, "false")
    if value.strip().lower() not in ("true", "false"):
        raise BadUsage(f"the annotation {WARM} must be true or false, not {value[:40]!r}.")
    return bool(value.strip().lower() == "true")


def handed_down(workload: _Json, before: _Json | None) -> _Json:
    """Its template's metadata. Pods know nothing of their workload's annotations, so those are copied."""
    metadata = workload["spec"]["template"].get("metadata") or {}
    own, old = ((each or {}).get("metadata", {}).get("annotations") or {} for each in (workload, before))
    annotations = {k: v for k, v in (metadata.get("annotations") or {}).items() if v != _among(old).get(k)}
    metadata = metadata | {"annotations": annotations | _among(own)}
    labels = {key: value for key, value in (metadata.get("labels") or {}).items() if key != WARM}
    # So a pod that the webhook has missed is seen too, and gets an event.
    return metadata | {"labels": labels | ({WARM: "true"} if is_asked_for(metadata) else {})}


def _among(annotations: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in annotations.items() if key in _HANDED_DOWN and WARM in annotations}


def main_container(pod: _Json) -> str:
    """As kubectl chooses it."""
    annotations = pod.get("metadata", {}).get("annotations") or {}
    name: str = annotations.get(_DEFAULT_CONTAINER) or pod["spec"]["containers"][0]["name"]
    return name


def options(pod: _Json, namespace: str, container: _Json, ours: tuple[str, ...]) -> list[str]:
    """For `ranksnap run`. `ours` are the volumes that the webhook adds."""
    metadata, spec = pod.get("metadata") or {}, pod["spec"]
    job_name(namespace, metadata.get("name") or "pod")
    volumes = {v["name"]: {k: v[k] for k in v if k != "name"} for v in spec.get("volumes") or ()}
    mounts = [
        (mount, volumes.get(mount["name"], {}))
        for mount in container.get("volumeMounts") or ()
        if mount["name"] not in ours
    ]
    shape = [
        [_only(spec, _OF_POD), _only(container, _OF_CONTAINER)],
        [_only(each, _OF_INIT_CONTAINER) for each in spec.get("initContainers") or ()],
        [(mount | {"name": None}, volume) for mount, volume in mounts],
        (metadata.get("annotations") or {}).get(_RESTARTED),
    ]
    variables: list[_Json] = [POD_VARIABLE, *(container.get("env") or ())]
    asked = {
        "workload": _workload(metadata),
        "spec": warm.digest(shape),
        "identities": sorted({v["name"] for v in variables if _is_identity(v.get("valueFrom") or {})}),
        "files": sorted(mount["mountPath"] for mount, volume in mounts if _holds_settings(volume)),
        "skipped": sorted(path for mount, volume in mounts for path in _pods_own(mount, volume)),
    }
    # The kubelet expands $(NAME), and turns $$ back into $.
    text = json.dumps(asked, separators=(",", ":")).replace("$", "$$")
    return [f"--job={namespace}.$({POD_VARIABLE['name']})", f"--warm={text}"]


def _only(document: _Json, fields: tuple[str, ...]) -> _Json:
    return {field: document[field] for field in fields if document.get(field)}


def _workload(metadata: _Json) -> str:
    owner = next((each for each in metadata.get("ownerReferences") or () if each.get("controller")), None)
    if not owner:
        return f"Pod/{metadata.get('name') or metadata.get('generateName') or 'pod'}"
    ending = f"-{(metadata.get('labels') or {}).get('pod-template-hash')}"
    if owner["kind"] == "ReplicaSet" and owner["name"].endswith(ending):
        return f"Deployment/{owner['name'].removesuffix(ending)}"
    return f"{owner['kind']}/{owner['name']}"


def _is_identity(source: _Json) -> bool:
    """Labels are not: a pod with another index in a Job or a StatefulSet has other work to do."""
    return (source.get("fieldRef") or {}).get("fieldPath") in _IDENTITIES


def _holds_settings(volume: _Json) -> bool:
    return any(volume.get(kind) for kind in ("secret", "configMap", "projected", "downwardAPI"))


def _pods_own(mount: _Json, volume: _Json) -> Iterator[str]:
    """The files in such a volume that differ for every pod."""
    for source in (volume, *((volume.get("projected") or {}).get("sources") or ())):
        items = [source[kind] for kind in ("serviceAccountToken",) if source.get(kind)]
        for item in (source.get("downwardAPI") or {}).get("items") or ():
            field = (item.get("fieldRef") or {}).get("fieldPath")
            items += [item] if field in (*_IDENTITIES, "metadata.labels", "metadata.annotations") else []
        below = PurePosixPath(mount.get("subPath") or ".")
        for path in (PurePosixPath(item["path"]) for item in items):
            if path.is_relative_to(below):
                yield str(mount["mountPath"] / path.relative_to(below))
