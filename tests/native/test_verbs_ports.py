"""A rank is restored on a port with another name, other tables, other options and other IP addresses."""

import errno
import shutil
import socket
import subprocess
from types import SimpleNamespace

import pytest

from ranksnap.model.errors import StepError
from ranksnap.node.ranks.rdma import Verbs, devices, shortfalls
from tests.native.verbs_rig import HERE, Driver, build_provider, compile_c, with_library_sources, write_sysfs

DEFAULT, TENANT, OTHER, LIMITED = 0xFFFF, 0x8012, 0x8034, 0x0012
LINK_LOCAL, IPV4 = "fe80" + "0" * 27 + "1", "0" * 20 + "ffff0a000001"
OLD = "/sys/class/infiniband/null0"


@pytest.fixture(scope="module")
def program(tmp_path_factory, tools):
    build_provider(folder := tmp_path_factory.mktemp("rank"))
    library = tools / "preload/libranksnap_verbs.so"
    compile_c("-no-pie", "-fno-pie", "-o", folder / "rank", HERE / "verbs_port_rank.c", library)
    return folder / "rank"


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Gives the node this one device, in place of those that it had."""
    monkeypatch.setattr(devices, "_SYSFS", sysfs := tmp_path / "class/infiniband")

    def node(**device):
        shutil.rmtree(sysfs, ignore_errors=True)
        return write_sysfs(sysfs, **{"link": "InfiniBand", "lid": 5, **device})

    return node


@pytest.fixture
def rank(program, node, tmp_path):
    node(pkeys=(DEFAULT, TENANT, OTHER))
    with Driver(tmp_path, [program], LD_LIBRARY_PATH=program.parent) as rank:
        yield rank


def restore(rank):
    rank.restore()
    rank.verbs.release(rank.processes)


def stop(rank):
    use = rank.verbs.survey(rank.processes)
    rank.pause()
    return use


@pytest.mark.parametrize("later_card", [0b0110, 0b1111])
def test_a_queue_pair_has_the_options_that_it_agreed_on_even_on_a_better_card(rank, later_card):
    rank.tell("card 6")
    assert (rank.tell("connect 0 0xb"), rank.tell("options")) == (0, 0b0010)
    for _ in range(2):
        stop(rank)
        rank.tell(f"card {later_card}")
        restore(rank)
        assert rank.tell("options") == 0b0010


def test_options_that_were_only_asked_for_take_effect_after_the_restore(rank):
    rank.tell("card 7")
    rank.tell("connect 0 1")
    rank.tell("wish 6")
    stop(rank)
    restore(rank)
    assert (rank.tell("change"), rank.tell("options")) == (0, 6)


@pytest.mark.parametrize("later_card", [0b01, 0])
def test_a_card_that_lacks_an_agreed_option_fails_the_restore_each_time(rank, later_card):
    rank.tell("card 3")
    rank.tell("connect 0 3")
    stop(rank)
    rank.tell(f"card {later_card}")
    rank.tell("restore")
    for _ in range(2):
        with pytest.raises(StepError, match=r"stands in for null0 lacks options \(ECE\)"):
            rank.verbs.connect(rank.processes, [rank.verbs.rebuild(rank.processes)])


def test_a_partition_keeps_its_index_for_the_job_and_is_found_by_its_key(rank, node):
    rank.tell("connect 1")
    for pkeys, place in (((DEFAULT, 0, 0, TENANT), 3), ((TENANT, DEFAULT), 0)):
        stop(rank)
        node(pkeys=pkeys)
        restore(rank)
        assert (rank.tell("used"), rank.tell("index")) == (place, 1)
        assert (rank.tell("key 1"), rank.tell(f"find {TENANT}")) == (TENANT, 1)
        assert (rank.tell("key 2"), rank.tell(f"find {OTHER}"), rank.tell("key 200")) == (0, -1, -1)
        assert (rank.tell("connect 0"), rank.tell("used")) == (0, pkeys.index(DEFAULT))
        assert rank.tell("connect 2") == errno.ENOKEY
        assert (rank.tell("connect 1"), rank.tell("used")) == (0, place)


def test_a_node_without_a_partition_that_is_in_use_is_refused_by_its_key(rank, node):
    rank.tell("connect 1")
    use = stop(rank)
    assert use.lids == {"null0 port 1": 5}
    node(name="ibp3s0", pkeys=(TENANT,))
    assert list(shortfalls(use.needs, "n2")) == []
    node(pkeys=(DEFAULT, LIMITED))
    (problem,) = shortfalls(use.needs, "n2")
    assert "n2 has no RDMA device left to stand in for null0" in problem and "key 0x8012 on port 1" in problem


def test_a_restore_onto_ports_in_use_that_share_a_lid_fails(rank, node):
    rank.tell("connect 0")
    stop(rank)
    node(lid=9, pkeys=(DEFAULT,))
    rank.tell("restore")
    own = rank.verbs.rebuild(rank.processes)
    idle = own.replace(
        adapters=(own.adapters[0].replace(adapter=1, addresses=(("6", "9"),), lids_in_use=()),)
    )
    busy = own.replace(adapters=(idle.adapters[0].replace(lids_in_use=(6,)),))
    with pytest.raises(StepError, match=r"LID 5 and .* LID 6 both have the LID 9"):
        rank.verbs.connect(rank.processes, [own, busy])
    rank.verbs.connect(rank.processes, [own, idle])


@pytest.mark.root
def test_sysfs_answers_under_the_old_name_and_index_in_old_processes_and_new_ones(program, node, tmp_path):
    def start(*arguments):
        mount = f'mount --bind {tmp_path}/class /sys/class && exec "$@"'
        command = ["unshare", "--mount", "sh", "-c", mount, "sh", program, *arguments]
        return Driver(tmp_path, command, LD_LIBRARY_PATH=program.parent)

    def check(rank):
        for how in ("read", "stream"):
            assert [rank.tell(f"{how} {OLD}/ports/1/gid_attrs/ndevs/{index}") for index in range(3)] == [
                0,
                2,
                1,
            ]
            assert rank.tell(f"{how} {OLD}/ports/1/pkeys/1") == TENANT
        assert (rank.tell("slot"), rank.tell(f"read {OLD}0/ports/1/lid")) == (7, -1)
        assert rank.tell("exists /sys") == 1

    node(gids=(LINK_LOCAL, LINK_LOCAL, IPV4), pkeys=(DEFAULT, TENANT))
    with start() as rank:
        stop(rank)
        sysfs = node(
            name="roce7", gids=(LINK_LOCAL, IPV4, LINK_LOCAL), pkeys=(TENANT, DEFAULT), slot="0000:3a:00.7"
        )
        (netdevs := sysfs / "roce7/ports/1/gid_attrs/ndevs").mkdir()
        for index in "012":
            (netdevs / index).write_text(index)
        rank.tell("name roce7")
        restore(rank)
        check(rank)
        with start("roce7") as late:
            check(late)


def test_rdma_cm_is_given_todays_address_for_any_that_the_job_has_learnt(node, tmp_path, monkeypatch):
    def arrive(host, interface):
        """The port's GUID and its IPoIB addresses end in `host`."""
        gid = f"fe80{host:028x}"
        (netdev := node(gids=(gid,)).parent / "net" / interface).mkdir(parents=True)
        (netdev / "address").write_text("00000107" + gid)
        (netdev / "pkey").write_text("0xffff")
        ips = {socket.AF_INET: f"172.16.0.{host}", socket.AF_INET6: f"fd00::{host}"}
        found = {interface: [SimpleNamespace(family=family, address=ip) for family, ip in ips.items()]}
        monkeypatch.setattr(devices.psutil, "net_if_addrs", lambda: found)

    (control := tmp_path / "ctl").mkdir()
    for host, interface in enumerate(("ib0", "ibp1s0", "ibs3"), 1):
        arrive(host, interface)
        verbs = Verbs(control)
        if host > 1:
            verbs.connect([], [verbs.rebuild([])])
        verbs.survey([])
    (control / "addresses.table").write_text(
        "peer 192.168.0.1 10.0.0.9\nown 192.168.0.1 192.168.0.1\nown 172.16.0.1 10.0.0.3\nport 1 2\n"
        "peer 10.0.0.4 10.0.0.6\npeer 10.0.0.5 10.0.0.6\npeer 10.0.0.6 10.0.0.4\n"
        "peer fd01::1 fd01::2\npeer x y\n"
    )
    wanted = {  # what rdma_cm is given for it, and what the job is shown for it
        "172.16.0.1": "172.16.0.3 172.16.0.1",
        "172.16.0.3": "172.16.0.3 172.16.0.1",
        "fd00::1": "fd00::3 fd00::1",
        "10.0.0.5": "10.0.0.6 10.0.0.5",
        "10.0.0.6": "10.0.0.4 10.0.0.4",
        "::ffff:10.0.0.4": "::ffff:10.0.0.6 ::ffff:10.0.0.6",
        "fd01::2": "fd01::2 fd01::1",
        "192.168.0.1": "192.168.0.1 192.168.0.1",
        "0.0.0.0": "0.0.0.0 0.0.0.0",
    }
    program = with_library_sources("verbs_addresses.c", tmp_path / "addresses", "undefined")
    said = subprocess.check_output([program, *wanted], env={"RANKSNAP_CONTROL": control}, text=True)
    assert dict(zip(wanted, said.splitlines(), strict=True)) == wanted
