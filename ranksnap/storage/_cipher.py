"""AES-256-GCM, under keys that BLAKE3 derives from one secret.

Invariant: a derived key and a nonce never meet two different plaintexts. Each object has a key of its own,
derived from a keyed hash of all that it holds, and a chunk's nonce is its place in its pack. So nothing is
random, and an upload that is repeated, or made by two nodes, writes the same bytes.
"""

import secrets
import threading
from typing import Self

import numpy as np
from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from numpy.typing import NDArray

TAG = 16
"""What sealing adds to a chunk."""
SECRET = 32
_MAGIC = b"ranksnap sealed 1\n"
_ID, _SALT, _NONCE = 8, 32, 12
_HEAD = len(_MAGIC) + _ID + _SALT

_Data = bytes | memoryview


def sealed_by(data: bytes) -> str | None:
    """The id of the key that an object needs, or None if it is plain."""
    return data[len(_MAGIC) : len(_MAGIC) + _ID].hex() if data.startswith(_MAGIC) else None


class _Blocks(threading.local):
    """AES as a keyed function of one block. Nothing that it gives is stored."""

    def __init__(self, secret: bytes) -> None:
        self.encryptor = Cipher(algorithms.AES(secret), modes.ECB()).encryptor()


class Key:
    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self.id = self._derived("id")[:_ID].hex()
        self._cuts = _Blocks(self._derived("cuts"))

    @classmethod
    def new(cls) -> Self:
        return cls(secrets.token_bytes(SECRET))

    def _derived(self, purpose: str, *material: _Data) -> bytes:
        hasher = blake3(f"{purpose}\0".encode(), key=self.secret)
        for part in material:
            hasher.update(part)
        return hasher.digest()

    def veil(self, name: bytes) -> str:
        """Stands for a name, and tells nothing of it."""
        return self._derived("name", name)[:20].hex()

    def seal(self, place: str, data: _Data) -> bytes:
        """It opens only for the same `place`, so one object cannot be passed off as another."""
        salt = self._derived("salt", f"{place}\0".encode(), data)
        cipher = AESGCM(self._derived("object", salt))
        return _MAGIC + bytes.fromhex(self.id) + salt + cipher.encrypt(bytes(_NONCE), data, place.encode())

    def open(self, place: str, sealed: bytes) -> bytes | None:
        """None if it was altered, or sealed by another key."""
        if sealed_by(sealed) != self.id:
            return None
        cipher = AESGCM(self._derived("object", sealed[_HEAD - _SALT : _HEAD]))
        try:
            return cipher.decrypt(bytes(_NONCE), memoryview(sealed)[_HEAD:], place.encode())
        except InvalidTag:
            return None

    def for_pack(self, pack: str) -> "PackCipher":
        """A pack's name must follow from the stored bytes of all its chunks."""
        return PackCipher(AESGCM(self._derived("pack", pack.encode())))

    def scramble(self, sums: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """Keeps a reader of the store from working out where data that they know would be cut."""
        blocks = self._cuts.encryptor.update(np.repeat(sums, 2).tobytes())
        return np.frombuffer(blocks, np.uint64)[::2]


class PackCipher:
    """`start` is the sealed chunk's place in its pack, and `digest` that of its plain bytes."""

    def __init__(self, cipher: AESGCM) -> None:
        self._cipher = cipher

    def seal(self, stored: memoryview, start: int, digest: bytes, place: memoryview) -> None:
        self._cipher.encrypt_into(start.to_bytes(_NONCE, "little"), stored, digest, place)

    def open(self, sealed: memoryview, start: int, digest: bytes, place: memoryview) -> bool:
        try:
            self._cipher.decrypt_into(start.to_bytes(_NONCE, "little"), sealed, digest, place)
        except InvalidTag:
            return False
        return True
