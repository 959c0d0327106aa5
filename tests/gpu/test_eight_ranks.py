"""One node's eight ranks share memory as NCCL does by default: by P2P, NVLS and host cuMem."""

import pytest

from ranksnap.model import cut
from ranksnap.node.gpu import host_memory
from ranksnap.node.gpu.blocks import Index
from ranksnap.node.ranks.collectives import Cut
from tests.fakes.gpu import GPUS, FakeGpu
from tests.gpu import default_nccl
from tests.gpu.ranks import agree, copy_and_go_on, through_the_image

pytestmark = pytest.mark.root

OLD, NEW = GPUS[:8], GPUS[8:]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("default-nccl")
    return default_nccl.build(folder, FakeGpu(folder / "tools").driver)


@pytest.mark.parametrize(("version", "transport"), [("610.1", "NVLS"), ("580.1", "P2P")])
def test_they_are_saved_and_moved_and_their_sums_stay_right(
    fake, owner, ranks, image, program, capfd, version, transport
):
    fake.install(version, OLD)
    processes, holder = ranks.start(program, 8, 8), Cut(ranks.control)
    warnings = owner.survey(processes, holder.nccl_ranks(processes)).warnings
    assert any("multicast" in warning for warning in warnings) == (transport == "P2P"), warnings

    def held_for(way, **options):
        reports = agree(holder, [processes])
        assert cut.agreed(reports) and [tally.seen for tally in reports[0].tallies.values()] == [8]
        host_memory.free(image)
        way(owner, processes, image, **options)
        holder.release(processes)
        ranks.make_progress()

    def change_gpus():
        assert [fake.used_bytes(gpu) for gpu in OLD] == [0] * 8
        fake.install(version, NEW)

    held_for(copy_and_go_on)
    shared = sorted((b.kind, len(b.members)) for b in Index.read(image).blocks if len(b.members) > 1)
    assert shared == [("device", 8)] * 8 + [("host", 2)] * 8 + [("multicast", 8)] * (transport == "NVLS")

    moves = dict(zip(OLD, reversed(NEW), strict=True))
    held_for(through_the_image, device_map=moves, between=change_gpus)
    assert [context.gpu for context in fake.contexts()] == list(moves.values())
    assert [fake.used_bytes(gpu) for gpu in OLD] == [0] * 8
    ranks.finish()
    assert capfd.readouterr().out.count(f"sums by {transport}") == 8 and fake.xids() == []
