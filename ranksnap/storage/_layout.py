"""The keys of format 1.

packs/CHECKPOINT/NAME                         chunks, end to end; never changed
trees/DIGEST                                  the index of one node's image
checkpoints/CHECKPOINT/holds/UPLOAD           the packs of other checkpoints that an upload relies on
checkpoints/CHECKPOINT/offers/JOB-NODE-DIGEST says whose a tree is, for later uploads to borrow from
checkpoints/CHECKPOINT/commit/manifest.json
checkpoints/CHECKPOINT/signature              a server's word that it committed this manifest
dropped/CHECKPOINT                            empty, and kept for ever
damaged/CHECKPOINT/NAME                       a transfer found this pack damaged
blobs/KEY
imports/CHECKPOINT                            an import that is under way, and at last its manifest
exports/CHECKPOINT/NUMBER                     the parts of an export from another store
keys/NUMBER/ring                              the data keys of an encrypted store
probe-NODE                                    written and deleted before a checkpoint
"""

import re
from typing import NamedTuple

from blake3 import blake3

from ranksnap.model.errors import BadUsage

PACKS = "packs"
TREES = "trees"
CHECKPOINTS = "checkpoints"
DROPPED = "dropped"
DAMAGED = "damaged"
KEYS = "keys"
IMPORTS = "imports"
EXPORTS = "exports"

_MAX_KEY = 800
_PART = r"[A-Za-z0-9_][A-Za-z0-9_.=@+-]{0,199}"
_RING = re.compile(rf"{KEYS}/([0-9]{{8}})/ring")
_TELLING = re.compile(r"(blobs/(?:payloads|criu)/[^/]+)/(.+)")
_HOLD = re.compile(rf"{CHECKPOINTS}/{_PART}/holds/[0-9a-f]+")
_OFFER = re.compile(rf"{CHECKPOINTS}/({_PART})/offers/([0-9a-f]+)-([0-9a-f]+)-([0-9a-f]{{64}})")


class Offer(NamedTuple):
    checkpoint: str
    job: str
    node: str
    tree: str


def tag(name: str) -> str:
    """Stands for a job or a node in a key."""
    return blake3(name.encode()).hexdigest(8)


def _checked(text: str, pattern: str, what: str) -> str:
    if len(text) > _MAX_KEY or not re.fullmatch(pattern, text):
        raise BadUsage(f"{text[:80]!r} is not a valid {what} in the store")
    return text


def _id(checkpoint: str) -> str:
    return _checked(checkpoint, _PART, "checkpoint id")


def packs(checkpoint: str) -> str:
    return f"{PACKS}/{_id(checkpoint)}"


def tree(digest: str) -> str:
    return f"{TREES}/{_checked(digest, '[0-9a-f]{64}', 'digest')}"


def records(checkpoint: str) -> str:
    return f"{CHECKPOINTS}/{_id(checkpoint)}"


def hold(checkpoint: str, upload: str) -> str:
    return f"{records(checkpoint)}/holds/{upload}"


def offer(made: Offer) -> str:
    return f"{records(made.checkpoint)}/offers/{made.job}-{made.node}-{made.tree}"


def manifest(checkpoint: str) -> str:
    return f"{records(checkpoint)}/commit/manifest.json"


def signature(checkpoint: str) -> str:
    return f"{records(checkpoint)}/signature"


def tombstone(checkpoint: str) -> str:
    return f"{DROPPED}/{_id(checkpoint)}"


def damage_mark(pack: str) -> str:
    return DAMAGED + pack.removeprefix(PACKS)


def blob(key: str) -> str:
    return "blobs/" + _checked(key, f"{_PART}(/{_PART})*", "key")


def telling(blob: str) -> tuple[str, str]:
    """A blob's key in two parts. The second, if any, is a digest of its contents or has a node's name."""
    match = _TELLING.fullmatch(blob)
    return (match[1], match[2]) if match else (blob, "")


def staged(checkpoint: str) -> str:
    return f"{IMPORTS}/{_id(checkpoint)}"


def export(checkpoint: str) -> str:
    return f"{EXPORTS}/{_id(checkpoint)}"


def ring(number: int) -> str:
    return f"{KEYS}/{number:08}/ring"


def ring_number(key: str) -> int | None:
    match = _RING.fullmatch(key)
    return int(match[1]) if match else None


def probe(node: str) -> str:
    return f"probe-{tag(node)}"


def owner(key: str) -> str:
    """The checkpoint of a pack, record, tombstone or damage mark."""
    return key.split("/")[1]


def is_hold(key: str) -> bool:
    return _HOLD.fullmatch(key) is not None


def parse_offer(key: str) -> Offer | None:
    match = _OFFER.fullmatch(key)
    return Offer(*match.groups()) if match else None
