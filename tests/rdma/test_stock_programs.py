"""Debian's own RDMA programs, unmodified, on Soft-RoCE.

Each is connected before the first checkpoint and still is after the restore, so all that lies
between fell in the middle of its traffic. Then it runs to its end.
"""

import re

import pytest

from tests.rdma.jobs import SWAPPED

pytestmark = pytest.mark.root


def pingpong(program, port, options):
    command = f"{program} -g 1 -p {port} -c {options}"
    return f"paced serve {port} {command}", f"paced call {port} {command} n1"


def perftest(program, port, options="-s 16384", pace="paced"):
    command = f"{program} -x 1 -p {port} -D 3000 -f 1 -F -u 18 {options}"
    server = f"until_finish {command}" if program == "ib_send_bw" else command
    return f"{pace} serve {port} {server}", f"{pace} call {port} until_finish {command} n1"


def programs_of(commands):
    return [re.search(r"ibv?_\w+|rping|fi_pingpong", server)[0] for server, _ in commands.values()]


def plain_criu_dump(job, program):
    dump = (
        f"mkdir -p /tmp/{job.name}/no-plugins; pid=$(pgrep -nx {program[:15]});"
        "nsenter -t $pid -a /opt/ranksnap/tools/bin/criu dump --no-default-config "
        f" --libdir /tmp/{job.name}/no-plugins"
        f" -t $(awk '/^NSpid/ {{print $NF}}' /proc/$pid/status) -D /tmp/{job.name} -j --tcp-established 2>&1"
    )
    return job.lab.exec("n1", "sh", "-c", dump, check=False)


@pytest.mark.parametrize(
    ("pace", "thorough"),
    [
        pytest.param("paced", False, id="paced"),
        pytest.param("", True, marks=pytest.mark.full, id="flat out, with a checkpoint first"),
    ],
)
def test_rc_programs_survive_a_stop_and_restore(start, pace, thorough):
    commands = {
        "polling": pingpong("ibv_rc_pingpong", 7101, "-n 1200"),
        "events": pingpong("ibv_rc_pingpong", 7102, "-e -n 1500"),
        "write": perftest("ib_write_bw", 7103, "-s 16384 -t 16", pace),
        "send": perftest("ib_send_bw", 7104, "-s 16384 -t 16", pace),
        "read": perftest("ib_read_bw", 7105, "-s 16384 -t 16", pace),
    }
    programs = programs_of(commands)
    job = start(commands)
    job.wait_until_connected(programs)
    for program in set(programs) if thorough else ["ib_write_bw"]:
        plain = plain_criu_dump(job, program)
        assert plain.code and "handle_device_vma plugin failed" in plain.stdout, plain
    if thorough:
        job.checkpoint()
    job.stop()
    job.restore()
    job.wait_until_connected(programs)
    assert "invalid data" not in job.finish()


def test_other_kinds_of_queue_and_rdma_cm_survive_a_move(start):
    rping = "rping -V -C 250 -p 7205 -a"
    fabric = "fi_pingpong -p verbs -e msg -c -S 1024 -I 600"
    commands = {
        "datagrams": pingpong("ibv_ud_pingpong", 7201, "-e -n 1500"),
        "shared": pingpong("ibv_srq_pingpong", 7202, "-e -q 4 -n 5000"),
        "extended": pingpong("ibv_rc_pingpong", 7203, "-e -N -n 1500"),
        "atomic": perftest("ib_atomic_bw", 7204, "-t 16"),
        "rping": (f"paced serve 7205 {rping} 0.0.0.0 -s", f"paced call 7205 {rping} n1 -c"),
        "cm_write": perftest("ib_write_bw", 7206, "-R -s 16384 -t 16"),
        "fabric": (f"paced serve 7207 {fabric} -B 7207", f"paced call 7207 {fabric} -P 7207 n1"),
    }
    programs = programs_of(commands)
    job = start(commands)
    job.wait_until_connected(programs)
    job.stop()
    job.restore(*SWAPPED)
    job.wait_until_connected(programs)
    assert not re.search("invalid data|mismatch", job.finish())
