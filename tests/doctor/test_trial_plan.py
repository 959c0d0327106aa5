"""What a trial makes of hardware that the tests lack, and of its ranks' answers."""

from ranksnap.model import trial_plan
from ranksnap.model.gpu import Gpu, GpuUse
from ranksnap.model.nodes import NodeFacts
from ranksnap.model.rdma import RdmaDevice
from ranksnap.model.trial import Outcome, Row, TrialNode, TrialOrder
from ranksnap.release import RUNNING


def node(name, gpus=0, ports=(), busy=()):
    use = GpuUse(gpus=[Gpu(uuid=f"{name}{index}", name="H100") for index in range(gpus)])
    facts = NodeFacts(release=RUNNING, machine="x86_64", kernel="6", criu="4", gpu=use, rdma=ports)
    obstacles = {f"{name}{index}": "it is busy" for index in busy}
    devices = [RdmaDevice(name=port) for port in ports]
    return TrialNode(node=name, facts=facts, address="10.0.0.1", ports=devices, obstacles=obstacles)


def planned(*nodes):
    order = TrialOrder(name="trial-00000000", nodes=[n.node for n in nodes], actor="admin", secret="s")
    parts, rows = trial_plan.plan(order, nodes)
    return parts, {row.check: row.reason for row in rows}


def test_a_gpu_is_used_only_if_the_one_that_it_is_swapped_with_is_free_too():
    parts, reasons = planned(node("a", 4, busy=[0]), node("b", 3, busy=[1]))
    assert [[rank.gpu.uuid for rank in part] for part in parts] == [["a2"], ["b2"]]
    expected = ["on a, it is busy", "on b, it is busy", "", "b has no GPU 3"]
    assert [reasons[f"GPU {index} memory"] for index in range(4)] == expected


def test_every_port_meets_a_gpu_and_every_gpu_a_port():
    for gpus, ports in ((2, "uvwxy"), (8, "uv"), (0, "uv")):
        (ranks,), reasons = planned(node("a", gpus, tuple(ports)))
        assert len(ranks) == max(gpus, 1) and all(rank.ports for rank in ranks)
        assert {port.label for rank in ranks for port in rank.ports} == set(ports)
        assert ("RDMA from GPU memory" in reasons, "RDMA v, GPU 1 by dma-buf" in reasons) == (
            not gpus,
            gpus > 0,
        )


def test_ports_are_paired_by_name_and_then_in_order_and_one_left_over_is_not_tried():
    parts, reasons = planned(node("a", ports=("m0", "m1", "m2")), node("b", ports=("k0", "m1")))
    assert [[port.device.name for port in rank.ports] for (rank,) in parts] == [["m1", "m0"], ["m1", "k0"]]
    assert (reasons["RDMA m0/k0"], reasons["RDMA m2"]) == ("", "b has no port to pair with it")


def entered(stage, *results):
    outcomes = [Outcome(check="it", result=result, detail=result) for result in results]
    (row,) = trial_plan.enter([Row(check="it")], stage, outcomes)
    return row.results[stage], trial_plan.given_up([row])


def test_a_check_passes_only_if_every_rank_passed_it():
    assert entered("swap", "passed", "passed") == ("passed", ())
    assert entered("swap") == ("not tried", ())
    assert entered("swap", "passed", "failed", "passed") == ("failed", ("it",))
    assert entered("without", "passed", "not tried") == ("not tried", ("it",))


def test_what_works_without_ranksnap_and_is_lacking_with_it_has_failed():
    assert entered("running", "passed", "not tried") == ("failed", ("it",))
