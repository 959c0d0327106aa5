"""A chunk is named by the BLAKE3 of its bytes, and stored as one zstd frame if that is shorter."""

import threading
from contextlib import suppress

import numpy as np
import zstandard
from blake3 import blake3

from ranksnap.storage._cipher import TAG, PackCipher

_SAMPLES = 4
_SAMPLE = 1024
_WORTHWHILE = 7 / 8


class _Codec(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()
        self.scratch = memoryview(b"")


_codec = _Codec()


def digest(data: bytes | memoryview) -> bytes:
    return blake3(data).digest()


def compressed(data: memoryview) -> bytes | None:
    """None where it does not pay, which a sample shows at a small part of the cost."""
    step = len(data) // _SAMPLES
    if step > _SAMPLE:
        starts = range((step - _SAMPLE) // 2, step * _SAMPLES, step)
        sample = b"".join(data[start : start + _SAMPLE] for start in starts)
        if len(_codec.compressor.compress(sample)) > len(sample) * _WORTHWHILE:
            return None
    frame = _codec.compressor.compress(data)
    return frame if len(frame) < len(data) * _WORTHWHILE else None


def same(found: bytes | None, data: bytes | memoryview) -> bool:
    """`==` would compare a view byte by byte, which is slow."""
    return found is not None and len(found) == len(data) and found.startswith(data)


def scratch(size: int) -> memoryview:
    """The thread's own, until it next asks. Fresh memory for each chunk would cost more than the cipher."""
    if len(_codec.scratch) < size:
        _codec.scratch = np.empty(max(size, 2 * len(_codec.scratch)), np.uint8).data
    return _codec.scratch[:size]


def unsealed(cipher: PackCipher | None, stored: memoryview, start: int, digest: bytes) -> memoryview | None:
    """A chunk as it is stored without encryption, in `scratch`. None if it was altered."""
    if not cipher:
        return stored
    place = scratch(max(len(stored) - TAG, 0))
    return place if cipher.open(stored, start, digest, place) else None


def verified(stored: memoryview | None, length: int, expected: bytes) -> bytes | memoryview | None:
    """The chunk's bytes, or None if what is stored does not give them."""
    if stored is None:
        return None
    data: bytes | memoryview = stored
    if len(stored) < length:
        try:
            # The frame's own word for its size must not decide how much memory is taken.
            if zstandard.frame_content_size(stored) != length:
                return None
            data = _codec.decompressor.decompress(stored)
        except zstandard.ZstdError:
            return None
    return data if digest(data) == expected else None


def decompress_into(frame: memoryview, place: memoryview) -> bool:
    """Whether it filled the place. A damaged frame may do so with other bytes, which their digest shows."""
    with suppress(zstandard.ZstdError):
        if zstandard.frame_content_size(frame) == len(place):
            return _codec.decompressor.stream_reader(frame, read_size=len(frame)).readinto(place) == len(
                place
            )
    return False
