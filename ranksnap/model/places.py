"""Where a member of a job is. Records and steps call it the member's node.

A place is a node's name. But members with networks of their own, as pods have, can share a node. In a job of
several members, each of those has the place `NODE/PART`, so that whatever is keyed by node tells them apart.
"""

_LONGEST_PART = 63


def place(node: str, part: str) -> str:
    """The end of a pod's name is what sets it apart."""
    return f"{node}/{part[-_LONGEST_PART:].lstrip('.-')}" if part else node


def machine_of(where: str) -> str:
    return where.partition("/")[0]


def part_of(where: str) -> str:
    return where.partition("/")[2]
