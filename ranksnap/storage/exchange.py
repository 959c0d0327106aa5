"""Moves one checkpoint out of a store, or into one. See docs/export.md."""

import re
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from blake3 import blake3

from ranksnap.model.errors import BadUsage, NotFound, Refused
from ranksnap.model.manifest import Manifest
from ranksnap.model.record import Record
from ranksnap.storage import _channels, _export, _import, _layout, key_file
from ranksnap.storage._frames import Reader, Writer
from ranksnap.storage._retries import patience
from ranksnap.storage.store import Store

STREAM = "-"
_IN_STORE = re.compile(rf"(.+)/{_layout.EXPORTS}/([^/]+)/?")


class Exported(Record):
    checkpoint: str
    place: str
    """What to give `import`."""
    size: int
    digest: str
    encrypted: bool


async def export(store: Store, manifest: Manifest, where: str, keys: Path | None) -> Exported:
    """`where` is a file, `-` or a store. With `keys`, the export is sealed by the last of them."""
    key = key_file.read(keys)[-1] if keys else None
    async with AsyncExitStack() as stack:
        if where == STREAM:
            write = _channels.into_stream(sys.stdout.buffer, "stdout")
        elif "://" in where or Path(where, _layout.DROPPED).is_dir():
            other, folder = Store(where), _layout.export(manifest.id)
            if not key and await other.keys.is_in_use():
                raise Refused(f"the store {other.objects.name} is encrypted. Give a key of its with --keys.")
            stack.enter_context(patience())
            write = await stack.enter_async_context(_channels.into_store(other.objects, folder))
            where = f"{other.objects.name.rstrip('/')}/{folder}"
        elif Path(where).is_dir():
            raise BadUsage(f"{where or '.'} is a folder. Name a file in it, or a store by its URL.")
        else:
            write = await stack.enter_async_context(_channels.into_file(Path(where)))
        with patience():
            await _export.export(store.objects, manifest, store.index, out := Writer(write, key))
    return Exported(
        checkpoint=manifest.id, place=where, size=out.size, digest=out.digest, encrypted=bool(key)
    )


class Arriving:
    """An export whose manifest has been read."""

    def __init__(self, store: Store, source: Reader, manifest: Manifest, own_folder: str | None) -> None:
        self._store, self._source, self._own_folder = store, source, own_folder
        self.manifest = manifest

    async def stage(self, manifest: Manifest, digest: str | None) -> str:
        """Stores all under the id of `manifest`, for a server to commit. Returns what `staged` needs."""
        store, place = self._store, _layout.staged(manifest.id)
        with patience():
            if not await store.objects.exists(place):
                raise Refused(f"{store.objects.name} is not the server's store. Set RANKSNAP_STORE to that.")
            key = await store.keys.current()
            images = await _import.receive(store.objects, key, manifest.id, manifest, self._source, digest)
            data = manifest.replace(images=images).model_dump_json().encode()
            await store.objects.put(place, await store.keys.sealed(place, data))
        return blake3(data).hexdigest()

    async def tidy(self) -> None:
        """Once it is committed. An export that was sent into this very store has no more use."""
        if self._own_folder:
            await self._store.objects.delete_under(self._own_folder)


@asynccontextmanager
async def arriving(
    store: Store, where: str, keys: Path | None, own_keys: Path | None
) -> AsyncIterator[Arriving]:
    """With `keys`, the export must be sealed by one of them. It may be by one of `own_keys`."""
    held, own_folder = key_file.read(file) if (file := keys or own_keys) else [], None
    async with AsyncExitStack() as stack:
        if where == STREAM:
            read, where = _channels.from_stream(sys.stdin.buffer, "stdin"), "the export on stdin"
        elif "://" in where or Path(where).is_dir():
            if not (match := _IN_STORE.fullmatch(where if "://" in where else str(Path(where).absolute()))):
                raise BadUsage(
                    f"{where} is no export. Give a file, or STORE/exports/ID as `export` printed it."
                )
            objects, folder = Store(match[1]).objects, _layout.export(match[2])
            read = await stack.enter_async_context(_channels.from_store(objects, folder))
            own_folder = folder if objects.name == store.objects.name.rstrip("/") else None
        else:
            read = stack.enter_context(_channels.from_file(Path(where)))
        source = Reader(where, read, held, must_be_sealed=bool(keys))
        yield Arriving(store, source, await _import.read_manifest(source), own_folder)


async def expect(store: Store, id: str) -> None:
    """For a server. The command goes on only if it finds this, and so has the same store."""
    await store.keys.for_nodes()  # so that a command without the key is refused, even in a new store
    await store.objects.put(_layout.staged(id), b"")


async def staged(store: Store, id: str, digest: str) -> Manifest:
    """For a server. The digest came from an admin, so whoever can only write to the store has no say."""
    data = await store.objects.get(place := _layout.staged(id))
    if not data:
        raise NotFound(f"the store {store.objects.name} has no whole import {id}. Import it again.")
    if blake3(data := await store.keys.opened(place, data)).hexdigest() != digest:
        raise Refused(f"import {id} was altered in the store {store.objects.name}. Nothing was imported.")
    return Manifest.model_validate_json(data)


async def unstage(store: Store, id: str) -> None:
    await store.objects.delete([_layout.staged(id)])
