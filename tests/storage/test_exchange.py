"""One checkpoint as a file, a stream or parts in another store, and back."""

import json
import os
import shutil
import struct
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import zstandard
from blake3 import blake3

from ranksnap.model.errors import BadUsage, NotFound, Refused, StepError
from ranksnap.model.imports import Import, given_to
from ranksnap.storage import Store, _channels, _import, exchange, key_file
from ranksnap.storage._frames import CHUNK, Kind, Writer
from ranksnap.storage._tree import EXTENT
from tests.storage import test_format
from tests.storage.images import MIB, changed, manifest_of, noise
from tests.storage.test_faults import KINDS, harm

OLD, NEW = "op-000000000000000a", "op-000000000000000b"
SMALL = {"shm/raw": noise(5000), "text": KINDS["compressed"][:9000], "empty": b""}


async def saved(store, *folders, id=OLD):
    manifest = manifest_of(id, *[await store.upload(id, folder) for folder in folders])
    await store.commit(manifest)
    return manifest


async def imported(store, where, keys=None, digest=None):
    """As the command and the server do it between them."""
    async with exchange.arriving(store, str(where), keys, None) as arriving:
        await exchange.expect(store, NEW)
        staged = await arriving.stage(given_to(arriving.manifest, Import(id=NEW, job="new"), "bob"), digest)
        await store.check(manifest := await exchange.staged(store, NEW, staged))
        await store.commit(manifest)
        await exchange.unstage(store, NEW)
        await arriving.tidy()
    return manifest


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def new_keys(file):
    key_file.add(file)
    return file


@pytest.fixture
def there(tmp_path):
    return Store(tmp_path / "there")


@pytest.fixture
async def export(store, image, tmp_path):
    done = await exchange.export(store, await saved(store, image(SMALL)), str(tmp_path / "export"), None)
    return Path(done.place)


@pytest.mark.parametrize("encrypted", ["neither", "here", "there"])
async def test_an_export_has_all_that_its_checkpoint_uses_once_and_nothing_else(
    backend, tmp_path, image, restores, encrypted
):
    keys = {encrypted: new_keys(tmp_path / "keys")}
    here, there = Store(backend.location, keys.get("here")), Store(tmp_path / "there", keys.get("there"))
    weights, gone = noise(12 * MIB), noise(1000, 7)
    await saved(here, image({"pages": weights, "a": gone, "b": noise(9000, 8)}), id="earlier")
    later = changed(weights, runs=1)
    folders = [
        image(SMALL | {"pages": later, "b": noise(9000, 8), "twice": later[: 2 * MIB] + bytes(MIB)}),
        image({"pages": later}),
        image({}),
    ]
    done = await exchange.export(here, await saved(here, *folders), str(file := tmp_path / "export"), None)
    data = file.read_bytes()
    assert (done.size, done.digest) == (len(data), blake3(data).hexdigest())
    assert len(data) < 1.5 * len(weights) and gone not in data and file.stat().st_mode & 0o777 == 0o600

    manifest = await imported(there, file, digest=done.digest)
    await there.collect()
    for node, folder in zip(manifest.images, folders, strict=True):
        assert await restores(there, node.tree, folder)
        assert (node.footprint.user, node.footprint.imported) == ("bob", True)
    stored = b"".join(path.read_bytes() for path in files_in(tmp_path / "there"))
    assert (SMALL["shm/raw"] in stored) == (encrypted != "there")
    assert sum(node.tree.stored_bytes for node in manifest.images) == sum(
        path.stat().st_size for part in ("packs", "trees") for path in files_in(tmp_path / "there" / part)
    )
    if encrypted == "neither":  # Under another key, memory is cut at other places.
        assert (await there.upload("next", folders[0], job="new")).stored_bytes < 4 * MIB


async def test_an_export_that_is_cut_or_altered_anywhere_is_refused_and_leaves_nothing(
    export, there, tmp_path
):
    data = export.read_bytes()
    places = sorted({*range(30), *range(0, len(data), 151), *range(len(data) - 45, len(data))})
    cut = (data[:at] for at in places)
    altered = (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in places)
    for bad in (*cut, *altered, data + b"\0", data + data):
        export.write_bytes(bad)
        with pytest.raises(Refused, match=f"^{export} "):
            await imported(there, export)
        assert not files_in(tmp_path / "there")
    export.write_bytes(data)
    with pytest.raises(Refused, match="not the one that was given"):
        await imported(there, export, digest="0" * 64)
    assert not files_in(tmp_path / "there")


async def forged(file, parts):
    """With right digests, as someone would who alters it on purpose."""
    with file.open("wb") as stream:
        out = Writer(_channels.into_stream(stream, "forged"), None)
        for kind, payload in parts:
            await out.put(kind, payload)
    return file


def frames(file):
    data, at, found = file.read_bytes(), len(b"ranksnap export 1\n"), []
    while at < len(data):
        code, length = struct.unpack_from("<cI", data, at)
        found.append((Kind(code), data[at + 5 :][:length]))
        at += 5 + length + 16
    return found


def in_json(kind, edit):
    def apply(parts):
        edit(document := json.loads(parts[kind]))
        parts[kind] = json.dumps(document).encode()

    return apply


def in_extents(field, value):
    def apply(parts):
        extents = np.frombuffer(parts[Kind.EXTENTS], EXTENT).copy()
        extents[field][-1] = value
        parts[Kind.EXTENTS] = extents.tobytes()

    return apply


def named(name):
    return in_json(Kind.IMAGE, lambda listing: listing["files"].append([name, 0]))


def replaced(kind, payload):
    return lambda parts: parts.update({kind: payload(parts[kind])})


def pack_of(length, stored):
    table = np.array([(blake3(bytes(100)).digest(), length, len(stored))], CHUNK)
    return replaced(Kind.PACK, lambda _: struct.pack("<I", 1) + table.tobytes() + stored)


HOSTILE = {
    "parent": (named("../outside"), "outside the image"),
    "absolute": (named("/outside"), "outside the image"),
    "through a file": (named("text/below"), "outside the image"),
    "twice": (named("shm"), "there twice"),
    "nul": (named("a\0b"), "outside the image"),
    "deep": (named("a/" * 100 + "b"), "too deep"),
    "many extents": (in_json(Kind.IMAGE, lambda d: d.update(extents=1 << 40)), "16,777,216 extents"),
    "huge file": (in_json(Kind.IMAGE, lambda d: d["files"].append(["f", 1 << 70])), "do not add up"),
    "negative": (in_json(Kind.IMAGE, lambda d: d["files"].extend([["f", -1], ["g", 1]])), "do not add up"),
    "unknown pack": (in_json(Kind.IMAGE, lambda d: d["packs"].append(-1)), "lists some that it lacks"),
    "unused pack": (in_json(Kind.IMAGE, lambda d: d["packs"].clear()), "packs that no image lists"),
    "huge image": (in_json(Kind.MANIFEST, lambda d: d["images"][0]["tree"].update(size=1 << 60)), "16 TiB"),
    "more than declared": (
        in_json(Kind.MANIFEST, lambda d: d["images"][0]["tree"].update(size=9)),
        "impossible",
    ),
    "no nodes": (in_json(Kind.MANIFEST, lambda d: d.update(images=[])), "nodes with different names"),
    "node": (in_json(Kind.MANIFEST, lambda d: d["images"][0].update(node="../n1")), "a bad name"),
    "version": (in_json(Kind.MANIFEST, lambda d: d.update(version=2)), "this release cannot read"),
    "nested": (replaced(Kind.MANIFEST, lambda _: b'{"a":' + b"[" * 1_000_000), "cannot read"),
    "bomb": (pack_of(100, zstandard.compress(bytes(MIB))), "does not match its digest"),
    "huge chunk": (pack_of(1 << 31, b"x"), "sizes are impossible"),
    "count": (replaced(Kind.PACK, lambda old: b"\xff" * 4 + old[4:]), "sizes are impossible"),
    "chunk": (replaced(Kind.PACK, lambda old: old[:-1] + bytes([old[-1] ^ 1])), "does not match its digest"),
    "past the end": (in_extents("offset", (1 << 64) - 1), "outside their files"),
    "no such file": (in_extents("file", 99), "outside their files"),
    "another digest": (in_extents("digest", bytes(32)), "differ from the chunks"),
    "no such pack": (in_extents("pack", 5), "packs that it does not list"),
    "half an extent": (replaced(Kind.EXTENTS, lambda old: old + b"x"), "another number of extents"),
    "no end": (lambda parts: parts.pop(Kind.END), "cut short"),
}


@pytest.mark.parametrize("case", HOSTILE)
async def test_hostile_contents_are_refused_though_their_digests_are_right(export, there, tmp_path, case):
    (edit, words), parts = HOSTILE[case], dict(frames(export))
    assert list(parts.items()) == frames(export)
    edit(parts)
    with pytest.raises(Refused, match=words):
        await imported(there, await forged(export, parts.items()))
    assert not files_in(tmp_path / "there")


async def test_a_length_past_the_limit_is_refused_without_waiting_for_its_bytes(there, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDWR), "wb", buffering=0) as held_open:
        held_open.write(b"ranksnap export 1\nM\xff\xff\xff\xff")
        with pytest.raises(Refused, match="too long"):
            await imported(there, pipe)


async def test_an_encrypted_export_needs_its_key_and_cannot_be_altered_on_purpose(
    store, there, export, tmp_path, image, restores
):
    keys, file = new_keys(tmp_path / "keys"), tmp_path / "sealed"
    await exchange.export(store, (await store.found_manifest(OLD))[0], str(file), keys)
    assert SMALL["shm/raw"] not in file.read_bytes() and b"x86_64" not in file.read_bytes()
    for source, given, words in [
        (file, None, "is encrypted with the key"),
        (file, new_keys(tmp_path / "other"), "is encrypted with the key"),
        (export, keys, "is not encrypted"),
        (await forged(tmp_path / "mixed", [frames(file)[0], *frames(export)[1:]]), keys, "was altered"),
        (await forged(tmp_path / "short", [frames(file)[0], *frames(file)[2:]]), keys, "was altered"),
    ]:
        with pytest.raises(Refused, match=words):
            await imported(there, source, given)
    assert await restores(there, (await imported(there, file, keys)).images[0].tree, image(SMALL))


async def test_an_export_goes_straight_into_another_store_and_is_no_checkpoint_until_imported(
    backend, tmp_path, image, restores, monkeypatch
):
    monkeypatch.setattr(_channels, "_PART", MIB)
    here, there = Store(tmp_path / "here"), Store(backend.location)
    manifest = await saved(here, source := image(SMALL | {"pages": noise(20 * MIB)}))
    url = backend.location if "://" in backend.location else f"file://{backend.location}"
    done = await exchange.export(here, manifest, url, None)
    await there.collect()
    assert len(backend.sizes("exports")) > 2 and backend.sizes() == backend.sizes("exports")
    with pytest.raises(Refused, match="exists"):
        await exchange.export(here, manifest, url, None)

    good = backend.read(part := f"exports/{OLD}/00000001")
    backend.raw.delete(part)
    with pytest.raises(Refused, match="cut short"):
        await imported(there, done.place)
    backend.raw.put(part, good)
    await imported(Store(tmp_path / "third"), done.place)
    assert await restores(there, (await imported(there, done.place)).images[0].tree, source)
    assert not backend.sizes("exports")
    with pytest.raises(NotFound, match="no whole export"):
        await imported(there, f"{url}/exports/{OLD}")

    await Store(tmp_path / "secret", new_keys(tmp_path / "keys")).put_blob("log", b"")
    with pytest.raises(Refused, match="is encrypted"):
        await exchange.export(here, manifest, str(tmp_path / "secret"), None)


async def test_an_export_that_fails_leaves_nothing_and_overwrites_nothing(store, backend, export, tmp_path):
    (out := tmp_path / "out").mkdir()
    manifest, before = (await store.found_manifest(OLD))[0], export.read_bytes()
    for where, kind, words in [
        (export, Refused, "exists"),
        (out, BadUsage, "is a folder"),
        (out / "none/file", StepError, "No such file"),
        ("/dev/full", StepError, "No space left"),
    ]:
        with pytest.raises(kind, match=words):
            await exchange.export(store, manifest, str(where), None)
    harm(backend, "packs", "altered")
    for where in (out / "file", f"file://{out}/store"):
        with pytest.raises(StepError, match="is altered in the store"):
            await exchange.export(store, manifest, str(where), None)
    assert not files_in(out) and export.read_bytes() == before


async def test_a_staged_import_cannot_be_altered_and_one_that_was_abandoned_is_collected(
    export, there, tmp_path, monkeypatch
):
    async with exchange.arriving(there, str(export), None, None) as arriving:
        manifest = given_to(arriving.manifest, Import(id=NEW, job="new"), "bob")
        with pytest.raises(Refused, match="is not the server's store"):
            await arriving.stage(manifest, None)
        await exchange.expect(there, NEW)
        digest = await arriving.stage(manifest, None)
    (staged := tmp_path / "there/imports" / NEW).write_bytes(staged.read_bytes().replace(b"bob", b"eve"))
    with pytest.raises(Refused, match="was altered"):
        await exchange.staged(there, NEW, digest)
    assert await there.collect() == 0
    monkeypatch.setattr(_import, "_ABANDONED_AFTER", timedelta(seconds=-60))
    await there.collect()
    assert files_in(tmp_path / "there") == [tmp_path / "there/dropped" / NEW]


def test_a_containers_job_keeps_its_owner_and_a_nodes_job_gets_no_containers():
    plain, ticket = manifest_of(OLD, {"digest": "", "size": 0, "stored_bytes": 0}), Import(id=NEW, job="j")
    [node] = plain.images
    boxed = plain.replace(
        images=[node.replace(footprint=node.footprint.replace(container=True, user="pod:a"))]
    )
    assert given_to(boxed, ticket, "pod:a").images[0].footprint.imported
    for manifest, owner in [(boxed, "pod:b"), (boxed, "root"), (plain, "pod:a"), (plain, "container:0")]:
        with pytest.raises(Refused, match=f"cannot become {owner}'s"):
            given_to(manifest, ticket, owner)


@pytest.mark.parametrize("name", ["plain", "sealed"])
async def test_an_export_of_format_1_is_read(there, tmp_path, image, restores, name):
    """`exports1/` is never written again. It has the checkpoint of `format1/`, and `format2/`'s key."""
    keys = Path(__file__).with_name("format2") / "keys" if name == "sealed" else None
    file = shutil.copy(Path(__file__).with_name("exports1") / name, tmp_path)
    assert await restores(there, (await imported(there, file, keys)).images[0].tree, image(test_format.FILES))
