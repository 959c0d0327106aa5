"""Faults of the store, as the user of a real checkpoint meets them."""

import time

import pytest

from tests.cluster import wait_until
from tests.exchange import Exchange


def test_a_closed_store_is_refused_and_a_flipped_bit_is_not_handed_down(lab):
    job, store = Exchange(lab).start(), lab.home / "store"
    try:
        first = job.do("checkpoint")
        lab.exec("n2", "mount", "-t", "tmpfs", "-o", "ro", "closed", store)
        try:
            refused = job.attempt("checkpoint", stop=True)
        finally:
            lab.exec("n2", "umount", "--lazy", store)
        assert refused.state == "refused" and {step.step for step in refused.steps} == {"preflight"}
        assert "n2 cannot store a checkpoint" in refused.error and "Read-only" in refused.error

        for pack in store.glob(f"packs/{first.id}/*"):
            data = bytearray(pack.read_bytes())
            data[len(data) // 2] ^= 1
            pack.write_bytes(data)
        job.do("checkpoint", stop=True)
        assert list(store.glob(f"damaged/{first.id}/*")), "no old pack was of use, so nothing was shown"
        job.do("restore")
        job.advance()
        job.finish()
    finally:
        job.clean_up()


@pytest.fixture
def job_on_s3(flaky, new_cluster):
    return Exchange(new_cluster(store=flaky.location).up("--nodes", 2)).start()


@pytest.mark.full
def test_a_store_that_answers_503_for_a_minute_costs_only_time(flaky, job_on_s3):
    job = job_on_s3
    for kind, options in (("checkpoint", {"stop": True}), ("restore", {})):
        end = time.monotonic() + 80  # longer than the workflow's own tries last
        flaky.fault = lambda *_, end=end: 503 if time.monotonic() < end else None
        job.do(kind, **options)
        assert time.monotonic() > end
    job.advance()
    job.finish()


@pytest.mark.full
@pytest.mark.parametrize("throttled", ["/packs/", "/commit/"])
def test_a_stop_that_waits_for_the_store_can_be_cancelled(flaky, job_on_s3, throttled):
    job = job_on_s3
    flaky.fault = lambda method, path: 503 if method == "PUT" and throttled in path else None
    id = job.begin("checkpoint", stop=True)
    wait_until(
        lambda: sum(throttled in path for _, path in flaky.requests) > 5, "the store to be asked again"
    )
    job.api.cancel(id)
    result = job.outcome(id, timeout=60)
    assert (result.state, result.error) == ("rolled_back", "the operation was cancelled")
    job.advance()
    job.finish()
