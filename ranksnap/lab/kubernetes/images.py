"""The lab's container images, put together with no registry and no builder.

ranksnap's own has the files and the settings that `infra/image` gives it. All that changes with its code is
in a thin top layer, and no layer is compressed, so a change costs seconds.
"""

import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import ranksnap
from ranksnap import paths
from ranksnap.model.errors import Refused
from ranksnap.toolchain import portable
from ranksnap.toolchain.cache import built, digest, scratch
from ranksnap.toolchain.commands import SYSTEM_PATH, Say, run

REPOSITORY = "localhost/ranksnap"
SANDBOX = "localhost/sandbox:1"
_PYTHON = "docker.io/library/python:3"
"""What Kubernetes makes of `python:3`, so that examples run both here and where there is a registry."""
_PACKAGE = Path(ranksnap.__file__).parent
_AUTHORITIES = Path("/etc/ssl/certs/ca-certificates.crt")
_INSTALLERS = {"py-rattler", "uv"}
_DRAFTS = shutil.ignore_patterns(".*", "*.pyc.*")
"""Another process may rename such a file at any moment."""
_BLOBS = "blobs/sha256"
_TYPE = "application/vnd.oci.image."


def infra() -> Path:
    if not (folder := _PACKAGE.parent / "infra").is_dir():
        raise Refused("--kubernetes needs the chart, which only a checkout has. Run `./dev setup` in one.")
    return folder


@dataclass(frozen=True)
class Image:
    name: str
    layers: Sequence[Path]
    """Each is a tar file, named by its SHA-256, in the `blobs/sha256` of some folder."""
    settings: Mapping[str, object]


def of_debian(debian: Path) -> list[Image]:
    """One that holds a pod's namespaces, and one for jobs."""
    base, python = (_cached(f"{debian.name}-{part}", debian / part) for part in ("base", "python"))
    path = {"Env": [f"PATH={SYSTEM_PATH}"]}
    return [
        Image(SANDBOX, [base], path | {"Entrypoint": ["sleep", "infinity"]}),
        Image(_PYTHON, [base, python], path | {"Cmd": ["python3"]}),
    ]


def dependencies(say: Say) -> Path:
    """The layer of ranksnap's portable copy, less its own code."""
    needed = _distributions()
    versions = sorted(f"{each.name}=={each.version}" for each in needed)
    recipe = digest(sys.version, Path(portable.__file__).read_bytes(), *versions)

    def build(folder: Path) -> None:
        say("Packing ranksnap's dependencies for its image (once)")
        with scratch() as root:
            portable.lay_out(root / "opt/ranksnap")
            wanted = {file.parts[0] for each in needed for file in each.files or ()} - {"ranksnap"}
            unwanted = [p for p in (root / "opt/ranksnap/lib/packages").iterdir() if p.name not in wanted]
            run("rm", "-rf", *unwanted)
            pack(root, folder)

    return _layer_in(built(f"kubernetes-layer-{recipe}", build))


def of_ranksnap(base: Path, dependencies: Path, folder: Path) -> Image:
    """Its tag follows from what it holds. The top layer is kept in `folder`."""
    scripts = [file for file in (infra() / "image").iterdir() if "-" in file.name]
    settings = _settings((infra() / "image/Containerfile").read_text())
    with scratch() as root:
        top = root / "opt/ranksnap"
        code = shutil.copytree(_PACKAGE, top / "lib/packages/ranksnap", ignore=_DRAFTS)
        shutil.copytree(paths.tools(), top / "tools", ignore=_DRAFTS)
        for to, files in {top / "bin": scripts, root / "etc/ssl/certs": [_AUTHORITIES]}.items():
            to.mkdir(parents=True)
            for file in files:
                shutil.copy(file, to)
        shutil.copy(_AUTHORITIES, top)
        sources = sorted(p for p in root.rglob("*") if p.is_file() and p.suffix != ".pyc")
        release = digest(base.name, dependencies.name, repr(settings), *map(Path.read_bytes, sources))
        if not (kept := folder / release).exists():
            (top / "release").write_text(f"{release}\n")
            run(sys.executable, "-m", "compileall", "-q", code)
            shutil.rmtree(folder, ignore_errors=True)
            pack(root, folder / "draft")
            (folder / "draft").rename(kept)
    return Image(f"{REPOSITORY}:{release}", [base, dependencies, _layer_in(kept)], settings)


def pack(root: Path, folder: Path) -> Path:
    """Makes a layer of the files in `root`, and keeps it in `folder`."""
    (folder / _BLOBS).mkdir(parents=True, exist_ok=True)
    draft = folder / "layer.tar"
    ownership = ("--owner=0", "--group=0", "--mode=a+rX")
    run("tar", "--create", *ownership, "--file", draft, *sorted(os.listdir(root)), cwd=root)
    with draft.open("rb") as file:
        return draft.rename(folder / _BLOBS / hashlib.file_digest(file, "sha256").hexdigest())


def load(images: Sequence[Image], ctr: Sequence[str]) -> None:
    """Gives a node's containerd the images, in place of any so named. It is sent only new layers."""
    present = run(*ctr, "content", "list", "--quiet")
    layers = {layer for image in images for layer in image.layers if layer.name not in present}
    with scratch() as folder:
        _describe(images, folder)
        members = ["."]
        for layer in layers:
            members += [f"--directory={layer.parents[2]}", f"{_BLOBS}/{layer.name}"]
        send = f'tar --create --blocking-factor=512 {shlex.join(members)} | "$@" images import -'
        run("sh", "-c", send, "sh", *ctr, cwd=folder)


def _describe(images: Sequence[Image], folder: Path) -> None:
    """Writes all of an OCI image layout but the layers."""
    (folder / _BLOBS).mkdir(parents=True)

    def pointer(kind: str, blob: Path) -> dict[str, object]:
        return {"mediaType": _TYPE + kind, "digest": f"sha256:{blob.name}", "size": blob.stat().st_size}

    def written(kind: str, document: Mapping[str, object]) -> dict[str, object]:
        data = json.dumps(document).encode()
        (blob := folder / _BLOBS / hashlib.sha256(data).hexdigest()).write_bytes(data)
        return pointer(kind, blob)

    def manifest(image: Image) -> dict[str, object]:
        layers = [pointer("layer.v1.tar", layer) for layer in image.layers]
        machine = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
        files = {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]}
        config = {"architecture": machine, "os": "linux", "config": image.settings, "rootfs": files}
        parts = {"schemaVersion": 2, "config": written("config.v1+json", config), "layers": layers}
        return written("manifest.v1+json", parts) | {"annotations": {"io.containerd.image.name": image.name}}

    (folder / "index.json").write_text(
        json.dumps({"schemaVersion": 2, "manifests": [*map(manifest, images)]})
    )
    (folder / "oci-layout").write_text(json.dumps({"imageLayoutVersion": "1.0.0"}))


def _cached(name: str, root: Path) -> Path:
    return _layer_in(built(name, lambda folder: pack(root, folder)))


def _layer_in(folder: Path) -> Path:
    return next((folder / _BLOBS).iterdir())


def _settings(containerfile: str) -> dict[str, object]:
    """Those of its last stage."""
    stage = containerfile.replace("\\\n", " ").rpartition("\nFROM ")[2]
    said = dict(re.findall(r"^([A-Z]+) (.*)", stage, re.MULTILINE))
    readers: dict[str, Callable[[str], object]] = {
        "Env": lambda text: shlex.split(text.replace("$PATH", SYSTEM_PATH)),
        "User": str,
        "Entrypoint": json.loads,
        "Cmd": json.loads,
    }
    return {name: read(said[name.upper()]) for name, read in readers.items()}


def _distributions() -> list[metadata.Distribution]:
    """ranksnap and all that it needs to run, without the tools of its developers."""
    found: dict[str, metadata.Distribution] = {}
    waiting, seen = [("ranksnap", "")], set()
    while waiting:
        if (wanted := waiting.pop()) in seen or wanted[0] in _INSTALLERS:
            continue
        seen.add(wanted)
        # In a checkout, the working folder may offer another `ranksnap`, which lists no installed file.
        places = [path for path in sys.path if path.endswith("-packages")]
        for each in metadata.distributions(name=wanted[0], path=places):
            found[each.name] = each
            waiting += _requirements(each, extra=wanted[1])
    return list(found.values())


def _requirements(distribution: metadata.Distribution, extra: str) -> Iterator[tuple[str, str]]:
    for line in distribution.requires or ():
        if extra in (re.findall(r"extra == ['\"]([^'\"]+)", line) or [""]):
            name, extras = re.findall(r"^([\w.-]+)\s*(?:\[(.*?)\])?", line)[0]
            yield from ((name, each.strip()) for each in {"", *extras.split(",")})
