"""The store: what the activities call. Nothing here blocks the event loop, and all can be cancelled."""

import asyncio
import json
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlsplit

from blake3 import blake3

from ranksnap.model.errors import BadUsage, NotFound, Refused, StepError, Unavailable
from ranksnap.model.manifest import Manifest, Tree
from ranksnap.storage import _check, _import, _layout, _retention, _room, _tree, _upload
from ranksnap.storage._cache import Cache
from ranksnap.storage._cipher import sealed_by
from ranksnap.storage._folder import Folder
from ranksnap.storage._keyring import Keyring
from ranksnap.storage._objects import Objects, open_bucket
from ranksnap.storage._packs import Packs
from ranksnap.storage._retries import patience
from ranksnap.storage._stored_image import StoredImage
from ranksnap.storage._tree import Index

_SCHEMES = ("s3", "gs", "az")


class Store:
    """A store that is down, full or closed to us raises `Unavailable`; damaged data raises `StepError`.

    Transfers and commits wait minutes for a store that throttles or is away, and then raise `StepError`.
    A key that is missing or wrong raises `Refused`.
    """

    def __init__(self, location: str | Path, keys: Path | None = None, cache: Cache | None = None) -> None:
        """A folder or a URL, which is first touched when it is first used. A file of `keys` encrypts it."""
        self._objects = _open(str(location))
        self.keys = Keyring(self._objects, keys)
        self._cache = cache

    @property
    def objects(self) -> Objects:
        """For this package's other public modules."""
        return self._objects

    async def demand_room(
        self, node: str, size: int = 0, *, nodes: int = 1, again: bool = False
    ) -> tuple[str, ...]:
        """Raises `Refused` if the store is full, or closed to this node. Returns warnings, within seconds.

        Each of the job's `nodes` has about `size` bytes of memory, which was stored before if `again`.
        """
        return await _room.demand_room(self._objects, node, size, nodes, again)

    async def upload(
        self,
        checkpoint: str,
        folder: Path,
        progress: Callable[[int], None] = lambda done: None,
        *,
        job: str = "",
        node: str = "",
        like: Sequence[Tree] | None = None,
        streamed: Collection[str] = (),
    ) -> Tree:
        """Store one node's image. A repeat sends only what has not arrived yet.

        `progress` is called on the event loop with the bytes of the image that are done so far.
        `job` and `node` lead to the earlier images that this one is most like, by a listing of all.
        `like` names those images instead, and then nothing is listed.
        `streamed` names the files that a restore will stream, which is faster with large chunks.
        """
        with patience():
            key = await self.keys.current()
            return await _upload.upload(
                self._objects, checkpoint, folder, job, node, like, progress, streamed, key
            )

    async def image(self, tree: Tree, cache: Literal["bypass", "use", "fill"] = "bypass") -> StoredImage:
        """Reads and verifies an image's index. To `fill` the node's cache is also to use it."""
        with patience():
            if not self._cache or cache == "bypass":
                return StoredImage(Packs(self._objects), await self.index(tree.digest))
            decode = partial(self._decoded, tree.digest)
            index, packs = await self._cache.open(self._objects, tree.digest, decode, fill=cache == "fill")
            return StoredImage(packs, index)

    async def index(self, digest: str) -> Index:
        return await self._decoded(digest, await self._objects.get(_layout.tree(digest)))

    async def _decoded(self, digest: str, data: bytes | None) -> Index:
        key = await self.keys.opening(data) if data else None
        return await asyncio.to_thread(_tree.decode, data, digest, key)

    async def tidy_cache(self) -> None:
        if self._cache:
            await self._cache.tidy(self._objects)

    async def download(
        self,
        tree: Tree,
        folder: Path,
        progress: Callable[[int], None] = lambda done: None,
        *,
        trusted: str | None = None,
    ) -> None:
        """Write an image into a folder, verified. Chunks that its files already hold are not fetched.

        The files that exist in the image's subfolder `trusted` are taken to be right, and are not read.
        """
        image = await self.image(tree)
        await image.download(image.files, folder, progress, [trusted] if trusted else [])

    async def commit(self, manifest: Manifest) -> str:
        """Make the checkpoint exist, and return the digest that the ledger must keep."""
        with patience():
            return await self._commit(manifest)

    async def _commit(self, manifest: Manifest) -> str:
        objects, checkpoint = self._objects, manifest.id
        offers = [_layout.parse_offer(item.key) for item in await objects.under(_layout.records(checkpoint))]
        await _retention.refuse_if_dropped(objects, checkpoint)
        uploaded = {offer.tree for offer in offers if offer}
        for image in manifest.images:
            if image.tree.digest not in uploaded:
                raise StepError(
                    f"the image of {image.node} is not in the store {objects.name}. "
                    "Give the server and every agent the same store, in RANKSNAP_STORE."
                )
        key, data = _layout.manifest(checkpoint), (await asyncio.to_thread(manifest.model_dump_json)).encode()
        created = await objects.create(key, await self.keys.sealed(key, data))
        stored = data if created else await self._opened(key)
        await _retention.refuse_if_dropped(objects, checkpoint)
        if stored is None:
            raise Unavailable(f"another write of the manifest of {checkpoint} is still under way")
        if stored != data:
            raise StepError(f"checkpoint {checkpoint} is already committed, with another manifest")
        return blake3(data).hexdigest()

    async def manifest(self, checkpoint: str, digest: str, *, patient: bool = False) -> Manifest:
        """If `patient`, it waits for the store as long as a transfer would."""
        with patience(patient):
            data = await self._committed(checkpoint)
        if blake3(data).hexdigest() != digest:
            raise StepError(
                f"the manifest of {checkpoint} in the store {self._objects.name} does not match its digest "
                "in the ledger: it was damaged or altered. Use another checkpoint."
            )
        return await asyncio.to_thread(_parse_manifest, checkpoint, data)

    async def digest_of(self, manifest: Manifest) -> str:
        """What `commit` returned, or would have. Raises unless the store holds this very manifest."""
        data = await self._committed(manifest.id)
        with suppress(ValueError):
            if await asyncio.to_thread(Manifest.model_validate_json, data) == manifest:
                return blake3(data).hexdigest()
        raise StepError(f"the manifest of {manifest.id} was altered in the store {self._objects.name}")

    async def _committed(self, checkpoint: str) -> bytes:
        data = await self._opened(_layout.manifest(checkpoint))
        if await _retention.is_dropped(self._objects, checkpoint):
            raise NotFound(f"checkpoint {checkpoint} was removed from the store {self._objects.name}")
        if data is None:
            raise NotFound(f"the manifest of {checkpoint} is missing from the store {self._objects.name}")
        return data

    async def _opened(self, key: str) -> bytes | None:
        data = await self._objects.get(key)
        return await self.keys.opened(key, data) if data else data

    async def checkpoint_ids(self) -> list[str]:
        """Of all that have records, committed or not."""
        return await self._objects.folders(_layout.CHECKPOINTS)

    async def found_manifest(self, checkpoint: str) -> tuple[Manifest, str]:
        """Whatever is there, and its digest. It is not to be trusted until something vouches for that."""
        data = await self._committed(checkpoint)
        with suppress(ValueError, AttributeError, RecursionError):
            manifest = await asyncio.to_thread(_parse_manifest, checkpoint, data)
            if manifest.id == checkpoint and manifest.images:
                return manifest, blake3(data).hexdigest()
        raise StepError(f"the manifest of {checkpoint} is damaged in the store {self._objects.name}")

    async def put_signature(self, checkpoint: str, signature: bytes) -> None:
        with patience():
            await self._objects.put(_layout.signature(checkpoint), signature)

    async def signature(self, checkpoint: str) -> bytes | None:
        return await self._objects.get(_layout.signature(checkpoint))

    async def is_dropped(self, checkpoint: str) -> bool:
        return await _retention.is_dropped(self._objects, checkpoint)

    async def check(self, manifest: Manifest) -> None:
        """Raises unless each index is sound, and each pack has its size and is not known to be damaged."""
        await _check.check(self._objects, manifest, self.index)

    async def drop(self, checkpoint: str) -> None:
        """Abort or remove a checkpoint, for good. `collect` frees its room."""
        await self._objects.put(_layout.tombstone(checkpoint), b"")
        await self._objects.delete_under(_layout.records(checkpoint))

    async def collect(self) -> int:
        """Delete what no checkpoint needs, and return its size in bytes. Safe at any time."""
        await _import.drop_abandoned(self._objects)
        return await _retention.collect(self._objects)

    async def holders_of_packs(self) -> list[str]:
        """The checkpoints that have chunks here. A removed one does, while another shares them."""
        return await self._objects.folders(_layout.PACKS)

    async def bytes_in_packs(self, checkpoint: str) -> int:
        return sum(pack.size for pack in await self._objects.under(_layout.packs(checkpoint)))

    async def put_blob(self, key: str, data: bytes) -> None:
        """Keep a small value. A key is plain names joined by `/`."""
        sealed = await self.keys.sealed(place := _layout.blob(key), data)
        await self._objects.put(await self.keys.veiled(place), sealed)

    async def get_blob(self, key: str) -> bytes:
        veiled = await self.keys.veiled(place := _layout.blob(key))
        data = await self._objects.get(veiled)
        if data is None and veiled != place:  # It may be from before the store was encrypted.
            data = await self._objects.get(place)
        if data is None:
            raise NotFound(f"{key} is not in the store {self._objects.name}")
        # A job's output may begin as a sealed object does.
        if sealed_by(data) and not await self.keys.is_in_use():
            return data
        return await self.keys.opened(place, data)

    async def list_blobs(self, prefix: str) -> list[str]:
        """The rest of each key that starts with these whole names. One that is being written may be there."""
        folder = _layout.blob(prefix)
        return [item.key.removeprefix(f"{folder}/") for item in await self._objects.under(folder)]

    async def blob_folders(self, prefix: str) -> list[str]:
        return await self._objects.folders(_layout.blob(prefix))

    async def delete_blobs(self, prefix: str) -> None:
        """Delete every value whose key starts with these whole names: `a/b` covers `a/b/c`, not `a/bc`."""
        key = _layout.blob(prefix.removesuffix("/"))
        await self._objects.delete_under(key)
        for place in {key, await self.keys.veiled(key)}:
            if await self._objects.exists(place):
                await self._objects.delete([place])


def _open(location: str) -> Objects:
    if not location or "\0" in location:
        raise BadUsage("RANKSNAP_STORE must name a folder, or a URL such as s3://bucket/prefix")
    if "://" not in location:
        return Folder(Path(location).expanduser().absolute())
    try:
        url = urlsplit(location)
    except ValueError as error:
        raise BadUsage(f"RANKSNAP_STORE is not a valid URL: {error}") from None
    if "@" in url.netloc:
        raise BadUsage("RANKSNAP_STORE must hold no credentials: give them in the environment")
    if url.scheme == "file" and not url.netloc and url.path:
        return Folder(Path(unquote(url.path)))
    if url.scheme not in _SCHEMES or not url.netloc:
        raise BadUsage(f"{location!r} is not a store: give a folder, or s3://, gs:// or az:// and a bucket")
    return open_bucket(location)


def _parse_manifest(checkpoint: str, data: bytes) -> Manifest:
    version = json.loads(data).get("version")
    if version != 1:
        raise Refused(
            f"checkpoint {checkpoint} has a manifest of version {version}, and this release reads "
            "version 1. Upgrade ranksnap."
        )
    return Manifest.model_validate_json(data)
