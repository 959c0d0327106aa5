"""Signatures by the servers' key, which is in neither the store nor the database."""

import hashlib
import hmac

from ranksnap.model.manifest import Manifest
from ranksnap.settings import Settings
from ranksnap.storage import Store

NO_KEY = "the server has no RANKSNAP_RECOVERY_KEY, so nothing in the store is signed. See docs/recovery.md."


class Signer:
    """With no key, it signs nothing and believes nothing."""

    def __init__(self, key: str | None) -> None:
        self._key = key.encode(errors="surrogateescape") if key else None

    @property
    def has_key(self) -> bool:
        return self._key is not None

    def sign(self, purpose: str, data: bytes) -> bytes:
        """The purpose keeps one kind of object from passing for another."""
        if self._key is None:
            return b""
        return hmac.digest(self._key, f"ranksnap {purpose}\0".encode() + data, "sha256").hex().encode()

    def has_signed(self, purpose: str, data: bytes, signature: bytes | None) -> bool:
        return self.has_key and hmac.compare_digest(self.sign(purpose, data), signature or b"")

    async def commit(self, store: Store, manifest: Manifest) -> str:
        """Its digest is enough to sign: it names its checkpoint, job and owner, and covers all the rest."""
        digest = await store.commit(manifest)
        if self.has_key:
            await store.put_signature(manifest.id, self.sign("manifest", digest.encode()))
        return digest

    def has_signed_manifest(self, digest: str, signature: bytes | None) -> bool:
        return self.has_signed("manifest", digest.encode(), signature)


def copy_name(settings: Settings) -> str:
    """Of this installation's copy of the log. So a new key starts a new copy, which it signs whole."""
    if fingerprint := Signer(settings.recovery_key).sign("name", b""):
        return f"signed-{fingerprint[:16].decode()}"
    temporal = f"{settings.temporal}/{settings.temporal_namespace}"
    return f"unsigned-{hashlib.sha256(temporal.encode(errors='replace')).hexdigest()[:16]}"
