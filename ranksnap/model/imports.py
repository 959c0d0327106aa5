"""What a checkpoint from another cluster must be like, and what it becomes here."""

from ranksnap.model.errors import BadUsage, Refused
from ranksnap.model.manifest import Manifest
from ranksnap.model.names import MAX_NODES, check_job, check_name, is_operation_id
from ranksnap.model.places import machine_of, part_of
from ranksnap.model.record import Record

MOST_IMAGE_BYTES = 16 << 40


class Import(Record):
    """The id and the job that an import gets."""

    id: str
    job: str


def fault_of(manifest: Manifest) -> str | None:
    """The end of a sentence about the export, if no cluster could have written this."""
    nodes = [image.node for image in manifest.images]
    if not 0 < len(nodes) <= MAX_NODES or len(set(nodes)) < len(nodes):
        return f"does not have from 1 to {MAX_NODES:,} nodes with different names"
    if not all(0 <= image.tree.size <= MOST_IMAGE_BYTES for image in manifest.images):
        return f"has an image of over {MOST_IMAGE_BYTES >> 40} TiB"
    if not is_operation_id(manifest.id) or not manifest.created.tzinfo:
        return "has an id or a time that no checkpoint has"
    try:
        check_job(manifest.job)
        for node in nodes:
            check_name(machine_of(node), "node name")
            check_name(part_of(node) or "none", "pod name")
    except BadUsage as error:
        return f"has a bad name: {error}"
    return None


def demand_fit(manifest: Manifest, owner: str) -> None:
    """Only nodes know their users, so they check the rest before a restore."""
    for footprint in (image.footprint for image in manifest.images):
        if (footprint.container or ":" in owner) and not (footprint.container and footprint.user == owner):
            where = "in a container" if footprint.container else "outside any container"
            raise Refused(
                f"the job ran {where} as {footprint.user[:80]!r}, and cannot become {owner}'s. "
                "Nothing was imported."
            )


def given_to(manifest: Manifest, ticket: Import, owner: str) -> Manifest:
    demand_fit(manifest, owner)
    images = tuple(
        image.replace(rehearsed=False, footprint=image.footprint.replace(user=owner, imported=True))
        for image in manifest.images
    )
    return manifest.replace(id=ticket.id, job=ticket.job, images=images)
