"""A chunk is named by the BLAKE3 of its bytes, and stored as one zstd frame if that is shorter."""

import threading
from contextlib import suppress

import zstandard
from blake3 import blake3

_SAMPLES = 4
_SAMPLE = 1024
_WORTHWHILE = 7 / 8


class _Codec(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()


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


def verified(stored: memoryview, length: int, expected: bytes) -> bytes | memoryview | None:
    """The chunk's bytes, or None if what is stored does not give them."""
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


def decompress_into(frame: memoryview, place: memoryview) -> None:
    """A frame that is damaged leaves other bytes there than the chunk's, which their digest shows."""
    with suppress(zstandard.ZstdError):
        if zstandard.frame_content_size(frame) == len(place):
            _codec.decompressor.stream_reader(frame, read_size=len(frame)).readinto(place)
