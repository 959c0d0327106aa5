"""A copy of some pages in the GPU's own free memory, which is far quicker than one to the host."""

from collections.abc import Sequence

from ranksnap.node.holder.arena import Piece
from ranksnap.node.holder.cuda import Cuda, CudaError


def stash(cuda: Cuda, pieces: Sequence[Piece], room: int) -> tuple[Sequence[Piece], list[Piece]]:
    """Begins to copy as many of the last pieces as fit in `room`. Returns the others, and the copies."""
    count = 0
    while count < len(pieces) and (room := room - pieces[-1 - count].size) >= 0:
        count += 1
    left, taken = pieces[: len(pieces) - count], pieces[len(pieces) - count :]
    if not taken:
        return pieces, []
    try:
        base = cuda.make("cuMemAlloc_v2", sum(piece.size for piece in taken))
    except CudaError:  # somebody has just taken the room
        return pieces, []
    copies = [piece._replace(address=base + piece.offset - taken[0].offset) for piece in taken]
    for piece, copy in zip(taken, copies, strict=True):
        cuda.call("cuMemcpyAsync", copy.address, piece.address, piece.size, 0)
    return left, copies
