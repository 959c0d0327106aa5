"""Replicas of a job of two nodes talk only among themselves."""

import pytest

from tests.replicas.family import Commanded, socket_on


@pytest.fixture
def pair(new_job):
    """It has a connection whose listener is still open, and one whose listener has been closed."""
    job = new_job(Commanded).start("n1", "n2")
    ports = job.port + 1, job.port + 2
    job(f"me = 'saved'\ndoor, hatch = (socket.create_server(('', p)) for p in {ports})\nme")
    job(f"lines = [socket.create_connection(('n1', p)) for p in {ports}]\n1", 1)
    job("lines = [door.accept()[0], hatch.accept()[0]]\nhatch.close(), answer(door, lambda: me)")
    return job


def talks_to_itself(job, first=0):
    job(f"me = {job.name!r}\n[line.sendall(me.encode()) for line in lines]", first)
    heard = job(f"[line.recv(99).decode() for line in lines] + [call(('n1', {job.port + 1}))]", 1 - first)
    return heard == [job.name] * 3


def test_two_replicas_keep_to_themselves_on_the_originals_nodes_and_on_others(pair):
    pair.do("checkpoint")
    beside, away = pair.replicate({}, {"node_map": {"n1": "n3", "n2": "n4"}})
    assert [talks_to_itself(job) for job in (pair, beside, away, pair)] == [True] * 4

    # Saved beside its original, it finds that listening at its old address, as a service would be.
    pair(f"answer(socket.create_server(('', {pair.port + 3})), lambda: me)")
    with socket_on(pair.cluster, "n1") as service:
        service.bind(("", pair.port + 4))
        service.listen()
        beside.do("migrate", node_map={"n1": "n4", "n2": "n3"})
        assert beside(f"socket.create_connection(('n1', {pair.port + 4})).close()") is None
    assert beside(f"call(('n1', {pair.port + 3}))").startswith("ConnectionRefusedError")
    assert talks_to_itself(beside, first=1) and talks_to_itself(away) and talks_to_itself(pair)


@pytest.mark.full
def test_run_from_gathers_its_nodes_for_a_replica(pair):
    pair.do("checkpoint")
    replica = pair.relative()
    pair.cluster.start(replica.name, dict.fromkeys(("n1", "n3"), ("false",)), ["--from", pair.name])
    assert talks_to_itself(replica.wait_until_up()) and talks_to_itself(pair)
