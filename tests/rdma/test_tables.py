"""The keeper's side of RDMA, where it needs no rank."""

import itertools
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranksnap.model.errors import StepError
from ranksnap.model.process import Process
from ranksnap.model.rdma import DrainReport, IdTable, RdmaDevice, RdmaUse
from ranksnap.node.keeper.launch import JOB_DEFAULTS
from ranksnap.node.ranks.control import Answer, Channel
from ranksnap.node.ranks.rdma import Verbs, devices, local_devices, shortfalls, steps
from ranksnap.node.ranks.rdma.answers import rows
from ranksnap.node.ranks.rdma.packing import pack, unpack
from tests.native.verbs_rig import write_sysfs

RANK = Process(node="n1", pid=1 << 23, job_pid=7, name="train", rank=3)
word = st.integers(0, 2**32 - 1)


def link_local(host):
    return f"fe80{host:028x}"


def ipv4(host):
    return f"{0xFFFF0A000000 + host:032x}"


@pytest.fixture
def control(tmp_path):
    (tmp_path / "ctl").mkdir()
    return tmp_path / "ctl"


@pytest.fixture
def move_to(tmp_path, monkeypatch):
    def move_to(node, **device):
        monkeypatch.setattr(
            devices, "_SYSFS", write_sysfs(tmp_path / node, **device) if device else tmp_path / node
        )

    return move_to


@given(st.lists(st.tuples(word, word, word)))
def test_packed_rows_come_back(numbers):
    assert unpack(pack(numbers), 3) == sorted(numbers)


def test_a_large_node_s_queue_pairs_pack_into_little():
    assert len(pack((1000 + n, 70000 + n + n // 64) for n in range(8 * 4096))) < 2000


def test_without_a_device_every_step_does_nothing(control, move_to):
    move_to("bare")
    verbs = Verbs(control)
    assert (verbs.survey([RANK]), verbs.drain([RANK], 1)) == (RdmaUse(), DrainReport())
    verbs.seal([RANK], [DrainReport()], 1)
    assert verbs.rebuild([RANK]) == verbs.register_gpu_memory([RANK]) == IdTable()
    verbs.connect([RANK], [IdTable()])
    verbs.release([RANK])
    assert (list(control.iterdir()), local_devices()) == ([], ())


def test_a_node_keeps_its_first_addresses_over_two_moves(control, move_to):
    move_to("a", name="mlx5_0", gids=(link_local(1), link_local(1), ipv4(1)))
    Verbs(control).drain([], 1)
    move_to("b", name="mlx5_3", gids=(link_local(2), ipv4(2), link_local(2)))
    (first,) = Verbs(control).rebuild([]).adapters
    assert dict(first.addresses) == {link_local(1): link_local(2), ipv4(1): ipv4(2)}
    assert f"index 1 2 {ipv4(1)} 1\n" in (control / "verbs.devices").read_text()
    assert local_devices() == (RdmaDevice(name="mlx5_3", gid_index=1),)

    Verbs(control).drain([], 1)
    move_to("c", name="mlx5_0", gids=(link_local(3), link_local(3), ipv4(3)))
    (second,) = Verbs(control).rebuild([]).adapters
    assert (second.adapter, dict(second.addresses)[ipv4(1)]) == (first.adapter, ipv4(3))


def test_devices_are_paired_by_name_and_the_rest_in_order(control, move_to):
    for host, name in enumerate(("mlx5_0", "mlx5_1", "mlx5_2"), 1):
        move_to("a", name=name, gids=(link_local(host),))
    Verbs(control).drain([], 1)
    for host, name in enumerate(("mlx5_1", "mlx5_4", "mlx5_5"), 7):
        move_to("b", name=name, gids=(link_local(host),))
    assert [ids.addresses for ids in Verbs(control).rebuild([]).adapters] == [
        ((link_local(old), link_local(new)),) for old, new in ((1, 8), (2, 7), (3, 9))
    ]


def stand_ins(control):
    Verbs(control).rebuild([])
    lines = map(str.split, (control / "verbs.devices").read_text().splitlines())
    return [real for _, real in sorted(words[2:4] for words in lines if words[0] == "device")]


def test_the_same_card_and_then_the_same_slot_go_before_the_same_name(control, move_to):
    for n in range(3):
        move_to("a", name=f"mlx5_{n}", guid=n + 1, slot=f"0000:{n}a:00.0")
    Verbs(control).drain([], 1)
    for name, guid, bus in (("mlx5_0", 8, 1), ("mlx5_1", 3, 0), ("mlx5_2", 9, 7)):
        move_to("b", name=name, guid=guid, slot=f"0000:{bus}a:00.0")
    assert stand_ins(control) == ["mlx5_2", "mlx5_0", "mlx5_1"]


def test_a_container_gets_the_device_that_it_was_granted_and_not_the_one_that_it_had(
    control, move_to, tmp_path
):
    for number in range(2):
        move_to("a", name=f"mlx5_{number}", guid=number + 1)
        (verbs := tmp_path / f"infiniband_verbs/uverbs{number}").mkdir(parents=True)
        (verbs / "ibdev").write_text(f"mlx5_{number}\n")
        (verbs / "dev").write_text(f"231:{192 + number}\n")

    def grant(minor):
        return lambda wanted: [path for path, number in wanted.items() if number == os.makedev(231, minor)]

    Verbs(control, granted=grant(192)).drain([], 1)
    Verbs(control, granted=grant(193)).rebuild([])
    assert " mlx5_0 mlx5_1 1 2\n" in (control / "verbs.devices").read_text()
    assert [device.name for device in local_devices(grant(193))] == ["mlx5_1"]
    assert "no RDMA device left" in next(shortfalls({"mlx5_0": ()}, "n1", grant(0)))


def test_the_order_of_names_is_that_of_their_numbers(control, move_to):
    for node, names in (("a", ("ib1", "ib2")), ("b", ("mlx5_9", "mlx5_10"))):
        for name in names:
            move_to(node, name=name)
        if node == "a":
            Verbs(control).drain([], 1)
    assert stand_ins(control) == ["mlx5_9", "mlx5_10"]


def test_on_a_node_with_fewer_devices_those_that_the_job_has_open_are_served(control, move_to, monkeypatch):
    for n in range(3):
        move_to("a", name=f"mlx5_{n}", gids=(link_local(n + 1), ipv4(n + 1)))
    with monkeypatch.context() as patch:
        answer = Answer(RANK, "opened mlx5_1\nopened mlx5_2\nuses mlx5_2 1 1\n")
        patch.setattr(Channel, "ask", lambda *_, **__: [answer])
        needs = Verbs(control).survey([RANK]).needs
    move_to("b", name="mlx5_1", gids=(link_local(8), ipv4(8)))
    (problem,) = shortfalls(needs, "b")
    assert "stand in for mlx5_2" in problem and "a GID for RoCE v2 over IPv4 on port 1" in problem
    move_to("b", name="mlx5_2", gids=(link_local(9),))
    assert list(shortfalls(needs, "b")) == []
    assert stand_ins(control) == ["/", "mlx5_2", "mlx5_1"]


def test_lids_are_translated(control, move_to):
    move_to("a", gids=(link_local(1),), lid=5, link="InfiniBand")
    Verbs(control).drain([], 1)
    move_to("b", gids=(link_local(2),), lid=9, link="InfiniBand")
    assert ("5", "9") in Verbs(control).rebuild([]).adapters[0].addresses


def test_a_damaged_identity_is_an_error(control):
    (control / "verbs.identity").write_text('{"devices": [{"name": "a b"}]}')
    with pytest.raises(StepError, match="damaged"):
        Verbs(control).drain([], 1)


@given(st.text(alphabet="qp 019\n-x٣"))
def test_a_rank_s_answer_is_well_formed_or_an_error(text):
    try:
        found = list(rows([Answer(RANK, f"qp {text}")], "qp"))
    except StepError as error:
        assert "rank 3" in str(error)
    else:
        assert all(len(numbers) == 2 and max(numbers) < 2**32 for _, _, numbers in found)


@pytest.mark.parametrize(("later", "problems"), [("fd 5\n", 0), ("", 1)])
def test_a_channel_that_the_library_closes_and_opens_anew_is_not_taken_for_a_bypass(
    control, move_to, monkeypatch, later, problems
):
    move_to("bare")
    answers = itertools.chain([""], itertools.repeat(later))
    monkeypatch.setattr(steps, "_device_files", lambda _: {(5, "/dev/infiniband/rdma_cm")})
    monkeypatch.setattr(Channel, "ask", lambda *_, **__: [Answer(RANK, next(answers))])
    assert len(Verbs(control).survey([RANK]).problems) == problems


def test_rdma_is_never_turned_off():
    assert not {"UCX_TLS", "NCCL_IB_DISABLE"} & set(JOB_DEFAULTS)
