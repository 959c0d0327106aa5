"""Runs the container of one of the chart's pods as a plain process, with what a kubelet would give it."""

import base64
import secrets
from contextlib import contextmanager

from ranksnap.lab.agent import RANKSNAP
from ranksnap.lab.daemon import Daemon
from tests.kubernetes.control_plane import NAMESPACE, collection


def _secret(kubernetes, name, optional=False):
    path = f"{collection('v1', 'Secret', NAMESPACE)}/{name}"
    if optional and kubernetes.http.get(path).status_code == 404:
        return {}
    return {key: base64.b64decode(value).decode() for key, value in kubernetes.get(path)["data"].items()}


def _variables(kubernetes, container):
    found = {}
    for source in container.get("envFrom", ()):
        found |= _secret(kubernetes, **source["secretRef"])
    for variable in container.get("env", ()):
        if reference := variable.get("valueFrom", {}).get("secretKeyRef"):
            found[variable["name"]] = _secret(kubernetes, reference["name"])[reference["key"]]
        else:
            found[variable["name"]] = variable["value"]
    return found


def _files(kubernetes, spec, volume):
    if "secret" in volume:
        files = _secret(kubernetes, volume["secret"]["secretName"])
        return {item["path"]: files[item["key"]] for item in volume["secret"].get("items", ())} or files
    account = f"{collection('v1', 'ServiceAccount', NAMESPACE)}/{spec['serviceAccountName']}"
    token = kubernetes.http.post(f"{account}/token", json={"spec": {}}).json()["status"]["token"]
    return {"token": token, "ca.crt": (kubernetes.home / "ca.crt").read_text()}


@contextmanager
def running(kubernetes, spec, places=None):
    """`places` maps the addresses that only a cluster has to those of the test."""
    (container,) = spec["containers"]
    home = kubernetes.home / f"{container['name']}-{secrets.token_hex(3)}"
    places = {"https://kubernetes.default.svc": kubernetes.url, **(places or {})}
    volumes = {volume["name"]: volume for volume in spec.get("volumes", ())}
    for mount in container.get("volumeMounts", ()):
        if "emptyDir" not in (volume := volumes[mount["name"]]):
            (folder := home / mount["name"]).mkdir(parents=True)
            places[mount["mountPath"]] = str(folder)
            for name, text in _files(kubernetes, spec, volume).items():
                (folder / name).write_text(text)

    def local(text):
        for theirs, ours in places.items():
            text = text.replace(theirs, ours)
        assert not any(place in text for place in (".svc", "0.0.0.0", "s3://")), f"{text} is not the test's"
        return text

    env = {name: local(value) for name, value in _variables(kubernetes, container).items()}
    daemon = Daemon(home, container["name"])
    daemon.start([*RANKSNAP, *map(local, container["args"])], env | {"HOME": str(home)})
    try:
        yield daemon
    finally:
        daemon.stop()
        print(daemon.log.read_text())
