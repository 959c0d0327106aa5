"""A store that is encrypted, and its keys."""

import asyncio
import hashlib
import shutil
from pathlib import Path

import pytest
from blake3 import blake3

from ranksnap.model.attempt import Limits
from ranksnap.model.errors import BadUsage, NotFound, Refused, StepError
from ranksnap.settings import Settings
from ranksnap.storage import Store, _chunk, _keyring, _layout, _packing, key_file
from ranksnap.storage._cipher import Key
from ranksnap.storage._folder import Folder
from ranksnap.storage._retries import Away
from tests.storage import test_format
from tests.storage.images import MIB, changed, contents, manifest_of, noise
from tests.storage.test_faults import DAMAGE, KINDS, harm
from tests.storage.test_stream import streaming

MARKER = b"a-marker-9f27c1"


@pytest.fixture
def keys(tmp_path):
    key_file.add(file := tmp_path / "keys")
    return file


@pytest.fixture
def sealed(backend, keys):
    return Store(backend.location, keys)


def only_the_newest(keys):
    keys.write_text(keys.read_text().splitlines()[-1])


async def test_neither_contents_nor_names_give_anything_away(sealed, backend, image, restores):
    name, value = MARKER.decode(), noise(1000) + MARKER
    files = {name: value, "raw": noise(MIB) + value, "text": KINDS["compressed"] + value}
    tree = await sealed.upload("a", source := image(files), job=name, node="n1")
    manifest = manifest_of("a", tree).replace(job=name)
    digest = await sealed.commit(manifest)
    hashed = hashlib.sha256(value).hexdigest()
    blobs = [f"payloads/2026-01/{hashed}", f"criu/a/{name}/dump.log", "logs/1/2", "log/1"]
    for blob in blobs:
        await sealed.put_blob(blob, value)

    everything = b"\n".join(key.encode() + backend.read(key) for key in backend.sizes())
    telling = [name, hashed, _layout.tag(name), _layout.tag("n1"), digest, blake3(value).hexdigest(20)]
    frame = b"\x28\xb5\x2f\xfd"  # zstd's, which alone would hide the marker
    for secret in (*map(str.encode, telling), blake3(value).digest(), value[:20], b"tree 1\n" + frame):
        assert secret not in everything
    assert [await sealed.get_blob(blob) for blob in blobs] == [value] * len(blobs)
    assert await sealed.commit(manifest) == digest and await sealed.manifest("a", digest) == manifest
    await sealed.check(manifest)
    assert await restores(sealed, tree, source)
    stream, sink = await streaming(sealed, tree, *files)
    await stream.into(sink)
    assert all(sink.file(name, len(data)) == data for name, data in files.items())
    for blob in blobs:
        await sealed.delete_blobs(blob)
    assert not backend.sizes("blobs")


async def test_known_data_is_not_recognised_by_its_packs_names_or_sizes(tmp_path, image):
    source, packs = image({"weights": noise(32 * MIB)}), []
    for name in "ab":
        key_file.add(tmp_path / f"{name}.keys")
        await Store(tmp_path / name, tmp_path / f"{name}.keys").upload("a", source)
        packs.append({pack.name: pack.stat().st_size for pack in (tmp_path / name).glob("packs/a/*")})
    assert not packs[0].keys() & packs[1].keys()
    assert sorted(packs[0].values()) != sorted(packs[1].values())


def test_two_frames_of_one_chunk_never_share_a_key_and_many_small_chunks_fit():
    key, chunk = Key.new(), _packing.Chunk(bytes(32), length=100, stored=4)
    names = {_packing.pack("a", [chunk], memoryview(bytearray(f)), 0, key).key for f in (b"one.", b"two.")}
    assert len(names) == 2

    data = noise(600)
    chunks = [_packing.Chunk(blake3(data[at : at + 2]).digest(), 2, 2) for at in range(0, 600, 2)]
    for lead in (0, 4802):
        pack = _packing.pack("a", chunks, memoryview(bytearray(lead) + data), lead, key)
        cipher = key.for_pack(pack.key)
        parts = [(pack.data[18 * n :][:18], 18 * n, chunk.digest) for n, chunk in enumerate(chunks)]
        assert b"".join(bytes(_chunk.unsealed(cipher, *part)) for part in parts) == data


async def test_a_jobs_checkpoints_and_nodes_still_share_and_an_upload_resumes(backend, keys, image, restores):
    memory, nodes = noise(24 * MIB), [Store(backend.location, keys) for _ in range(2)]
    source = image({"pages": memory})
    first, twin = await asyncio.gather(*(node.upload("a", source, job="j") for node in nodes))
    assert first.digest == twin.digest and sum(backend.sizes("packs").values()) < 1.01 * len(memory)
    assert (await nodes[0].upload("a", source, job="j", like=[])).stored_bytes < MIB / 16
    second = await nodes[1].upload("b", later := image({"pages": changed(memory, runs=1)}), job="j")
    assert second.stored_bytes < len(memory) / 2
    await nodes[0].drop("a")
    await Store(backend.location).collect()
    assert await restores(nodes[0], second, later)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_bad_chunk_is_named_and_not_inherited(sealed, backend, image, restores, damage, kind):
    tree = await sealed.upload("a", source := image({"pages": KINDS[kind]}))
    key = harm(backend, "packs", damage)
    assert await restores(sealed, await sealed.upload("b", source), source)
    named = rf"chunk \w{{64}} of pages is {damage.split()[0]} .*{key}"
    with pytest.raises(StepError, match=named):
        await sealed.download(tree, image({}))
    with pytest.raises(StepError, match=named):
        await (await sealed.image(tree)).verify(["pages"], lambda _: None)


async def test_an_object_that_is_altered_or_moved_does_not_open(sealed, backend):
    await sealed.put_blob("one", b"1" * 100)
    backend.raw.put("blobs/moved", data := backend.read("blobs/one"))
    backend.raw.put("blobs/altered", data[:-1] + bytes([data[-1] ^ 1]))
    backend.raw.put("blobs/short", data[:40])
    for name in ("moved", "altered", "short"):
        with pytest.raises(StepError, match=f"blobs/{name} was damaged or altered"):
            await sealed.get_blob(name)


async def test_a_plain_value_may_begin_as_a_sealed_one_does(store):
    await store.put_blob("output", data := Key.new().seal("blobs/output", b"text"))
    assert await store.get_blob("output") == data


async def test_old_checkpoints_open_and_lend_nothing_that_is_plain(tmp_path, keys, image, restores):
    folder = shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "old")
    await Store(folder).put_blob("payloads/2026-01/abc", b"value")
    store, source = Store(folder, keys), image(test_format.FILES)
    tree = await store.upload("later", source)
    [saved] = (await store.manifest("op-0000000000000002", test_format.DIGEST)).images
    assert await restores(store, saved.tree, source)
    assert await store.get_blob("payloads/2026-01/abc") == b"value"
    for old in folder.glob("packs/op-*"):
        shutil.rmtree(old)
    assert await restores(store, tree, source)


async def test_a_rotation_rewrites_nothing_and_the_old_key_then_opens_nothing(
    sealed, backend, keys, image, restores
):
    old = await sealed.upload("a", source := image({"pages": noise(MIB)}))
    digest, first = await sealed.commit(manifest_of("a", old)), await sealed.keys.for_nodes()
    await sealed.put_blob("criu/a/n1/dump.log", b"log")
    stolen, before = shutil.copy(keys, keys.with_name("stolen")), backend.sizes()
    second, admin = key_file.add(keys), Store(backend.location, keys)
    assert await admin.keys.for_nodes() == first, "a new key is not used until all have it"
    assert [await admin.keys.rotate() for _ in range(2)] == [(True, second), (False, second)]
    assert backend.sizes().keys() ^ before.keys() == {_layout.ring(1), _layout.ring(2)}
    only_the_newest(keys)

    await sealed.keys.demand("n1", await admin.keys.for_nodes())  # as a running agent does
    new = await sealed.upload("b", source)
    assert backend.read(f"trees/{new.digest}")[:26] != backend.read(f"trees/{old.digest}")[:26]
    restarted = Store(backend.location, keys)
    assert (await restarted.manifest("a", digest)).images[0].tree == old
    assert await restores(restarted, old, source) and await restores(restarted, new, source)
    assert await restarted.get_blob("criu/a/n1/dump.log") == b"log"
    with pytest.raises(Refused, match=f"encrypted with the key {second}, which is not in .*stolen"):
        await Store(backend.location, Path(stolen)).image(old)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot read the key file .*other: No such file"),
        ("# none\n", "other holds no key"),
        ("\nsecret-word\n", "other, line 2: a key is 64 hexadecimal digits"),
        ("ab" * 32, "which is not in .*other"),
        ("unset", "encryption_keys is not set"),
    ],
)
async def test_without_the_key_nothing_is_read_or_written_and_the_cause_is_named(
    sealed, backend, tmp_path, image, text, cause
):
    tree, wanted = await sealed.upload("a", source := image({"f": MARKER})), await sealed.keys.for_nodes()
    if text is not None:
        (tmp_path / "other").write_text(text)
    other, before = Store(backend.location, None if text == "unset" else tmp_path / "other"), backend.sizes()
    for who, call in [
        ("the server cannot use the store: ", other.keys.for_nodes),
        ("n2 cannot use the store: ", lambda: other.keys.demand("n2", wanted)),
        ("", lambda: other.image(tree)),
        ("", lambda: other.upload("b", source)),
        ("", lambda: other.put_blob("log", MARKER)),
        ("", lambda: other.commit(manifest_of("a", tree))),
    ]:
        with pytest.raises(Refused, match=f"^{who}.*{cause}") as refusal:
            await call()
        assert "secret-word" not in str(refusal.value)
    assert backend.sizes() == before


async def test_a_key_that_only_a_node_has_or_that_lies_in_the_store_is_refused(sealed, keys):
    with pytest.raises(Refused, match=r"n1 .* has encryption_keys set, and the server does not"):
        await sealed.keys.demand("n1", None)
    with pytest.raises(Refused, match="inside the store"):
        await Store(keys.parent, keys).keys.for_nodes()


def test_an_agent_that_cannot_encrypt_is_refused_only_where_the_store_is_encrypted():
    limits = Limits.model_validate(Settings(), from_attributes=True)
    limits.demand_encryption({"n1": False})
    with pytest.raises(Refused, match="the agent on n2 is of a release that cannot"):
        limits.replace(store_key="ab").demand_encryption({"n1": True, "n2": False})


async def test_a_store_that_is_away_does_not_cost_a_checkpoint_its_admission(tmp_path, keys, monkeypatch):
    async def away(*_):
        raise Away("away")

    monkeypatch.setattr(Folder, "under", away)
    assert await Store(tmp_path / "store", keys).keys.for_nodes() == key_file.read(keys)[-1].id


async def test_a_damaged_ring_is_named_and_a_lost_one_is_put_back_by_whoever_knows_it(
    sealed, backend, keys, image, restores, monkeypatch
):
    tree = await sealed.upload("a", source := image({"f": MARKER}))
    harm(backend, "keys", "truncated")
    with pytest.raises(Refused, match="keys/00000001/ring is damaged"):
        await sealed.keys.for_nodes()
    harm(backend, "keys", "missing")
    with pytest.raises(StepError, match="a key that keys/ there lacks"):
        await Store(backend.location, keys).image(tree)
    monkeypatch.setattr(_keyring, "_FRESH_SECONDS", -1)
    await sealed.put_blob("log", b"")
    assert await restores(Store(backend.location, keys), tree, source)


def test_a_key_is_added_to_a_private_file_and_never_to_another_kind_of_file(tmp_path, keys):
    assert keys.stat().st_mode & 0o777 == 0o600
    keys.write_text("AB" * 32)
    added = key_file.add(keys)
    assert [key.id for key in key_file.read(keys)] == [Key(b"\xab" * 32).id, added]
    (other := tmp_path / "notes").write_text("my notes\n")
    with pytest.raises(BadUsage, match="line 1"):
        key_file.add(other)
    assert other.read_text() == "my notes\n"


async def test_a_store_of_format_2_is_read_and_kept(tmp_path, image, restores):
    """`format2/` is never written again. Its key was rotated between its two checkpoints."""
    example = shutil.copytree(Path(__file__).with_name("format2"), tmp_path / "example")
    store = Store(example / "store", example / "keys")
    await store.collect()
    for checkpoint, digest in (line.split() for line in (example / "digests").read_text().splitlines()):
        [saved] = (await store.manifest(checkpoint, digest)).images
        await store.download(saved.tree, tmp_path / checkpoint)
        assert contents(tmp_path / checkpoint) == contents(image(test_format.FILES))
    assert len(list(tmp_path.glob("op-*"))) == 2
    assert await store.get_blob("criu/op-0000000000000001/n1/dump.log") == b"a line\n"
    with pytest.raises(NotFound):
        await store.get_blob("criu/op-0000000000000001/n2/dump.log")
    tree = await store.upload("later", later := image({"borrowed": test_format.FILES["borrowed"]}))
    assert tree.stored_bytes < 1000 and await restores(store, tree, later)
