"""How the collectives library names communicators. `tests/gpu/test_cut.py` has the cut itself."""

import subprocess

from ranksnap.model.process import Process
from ranksnap.node.collectives import Cut
from tests.native.verbs_rig import HERE, compile_c


def test_a_rank_that_a_shrink_left_out_names_a_later_split_as_the_others_do(tools, tmp_path):
    nccl, program, source = tmp_path / "libnccl.so", tmp_path / "ranks", HERE / "collectives_ranks.c"
    compile_c("-DAS_NCCL", "-shared", "-fPIC", "-o", nccl, source)
    compile_c("-o", program, source, nccl)
    environment = {"RANKSNAP_CONTROL": tmp_path, "LD_PRELOAD": tools / "preload/libranksnap_collectives.so"}
    with subprocess.Popen([program], env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as ranks:
        assert ranks.stdout.readline() == b"ready\n"
        process = Process(node="n1", pid=ranks.pid, job_pid=ranks.pid, name="ranks")
        tallies = Cut(tmp_path).hold([process], [], 30).tallies
    assert sorted((tally.seen, tally.parties) for tally in tallies.values()) == [(2, 2), (3, 3), (3, 3)]
