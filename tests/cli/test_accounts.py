"""Two Unix accounts share a node, and neither has a token."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from ranksnap.model.audit import EventFilter
from tests.accounts import logged_in
from tests.cluster import wait_until
from tests.exchange import api

# It keeps a word in memory, and says it again at the end.
JOB = "word=$(id -u); echo began $word; until [ -e go ]; do sleep 0.2; done; echo ended $word"
ON_JOBS = (
    *("checkpoint", "restore", "restore --as mine", "verify", "migrate --map n1=n2", "kill", "ls", "show"),
    *("logs", "logs -f", "audit lineage", "retention set --keep-all", "retention unset", "retention run"),
)
ON_IDS = ("restore", "verify", "cancel", "show", "logs", "rm", "pin", "unpin")


@pytest.fixture
def users(lab):
    with logged_in(lab, "n1", 4331) as alice, logged_in(lab, "n1", 4332) as bob:
        yield alice, bob
        for user in (alice, bob):
            for job in user.ranksnap("ls", "--json").json["jobs"]:
                if job["state"] == "running":
                    user.ranksnap("kill", job["name"])


@pytest.mark.full
def test_each_user_does_all_to_their_own_job_and_nothing_to_the_others(lab, users):
    (alice, bob), train, admin = users, f"train-{secrets.token_hex(4)}", api(lab)

    def run(user, *arguments):
        def is_free():
            job = user.ranksnap("show", train, "--json", check=False).json
            return job.get("state") == "running" and not job["operation"]

        user.ranksnap("run", "--job", train, "--detach", *arguments)
        wait_until(is_free, f"the job of {user.name}")

    for user in users:
        run(user, "--", "sh", "-c", JOB)
    assert "Say which you mean" in lab.ranksnap("kill", train, check=False).stderr

    def both(work):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(work, users))

    def save(user):
        saved = user.ranksnap("checkpoint", train, "--stop", "--wait", "5m", "--json").json
        listing = user.ranksnap("ls", "--json").json
        assert {job["owner"] for job in listing["jobs"]} == {user.name} == {saved["actor"]}
        (use,) = [use for use in listing["usage"]["jobs"] if use["job"] == saved["job"]]
        assert (use["owner"], use["stored_bytes"]) == (user.name, saved["stored_bytes"])
        return saved["id"]

    alices, bobs = both(save)
    for user, other, theirs in ((alice, bob, bobs), (bob, alice, alices)):
        job, before = f"{train}@{other.name}", list(admin.events(EventFilter(job=f"{train}@{other.name}")))
        for command, subject in [*((c, job) for c in ON_JOBS), *((c, theirs) for c in ON_IDS)]:
            refused = user.ranksnap(*command.split(), subject, check=False)
            assert (refused.code, refused.stdout) == (1, ""), str(refused)
            assert refused.stderr.startswith("ranksnap: there is no "), str(refused)
        assert "there is no checkpoint" in user.ranksnap("export", theirs, "taken", check=False).stderr
        assert theirs not in user.ranksnap("audit").stdout + user.ranksnap("ls", "--operations").stdout
        assert list(admin.events(EventFilter(job=job))) == before
    for command in (
        "token ls",
        "recover",
        "audit verify",
        "audit rebuild",
        "retention set --default --keep-last 1",
    ):
        assert f"only the jobs of {bob.name}" in bob.ranksnap(*command.split(), check=False).stderr

    alice.ranksnap("restore", alices)
    run(bob, "--restore", "--", "true")
    with alice.spawn("logs", "-f", train) as following:
        assert following.stdout.readline() == f"began {alice.name}\n"
        drained = alice.ranksnap("drain", "n1", "--to", "n2", "--json")
        assert [(job["job"], job["result"]) for job in drained.json["jobs"]] == [(train, "moved")]
        assert "You reach only some jobs" in drained.stderr
        assert list(admin.job(f"{train}@{bob.name}").keepers) == ["n1"]
        bob.ranksnap("migrate", train, "--map", "n1=n3")
        for user in users:
            (user.home / "go").touch()
        assert (following.stdout.read(), following.wait()) == (f"ended {alice.name}\n", 0)
        assert following.stderr.read() == "==> n1 <==\n==> n2 <==\n"
    wait_until(lambda: admin.job(f"{train}@{bob.name}").finished, "the end of Bob's job")
    assert bob.ranksnap("logs", train).stdout == f"began {bob.name}\nended {bob.name}\n"

    for user in users:
        run(user, "--", "sleep", "600")
        user.ranksnap("kill", train)
        for checkpoint in admin.checkpoints(f"{train}@{user.name}") if user is alice else ():
            user.ranksnap("rm", checkpoint.id)
    assert lab.ranksnap("show", train, "--json").json["owner"] == bob.name
    actors = {
        (event.job, event.actor)
        for user in users
        for event in admin.events(EventFilter(job=f"{train}@{user.name}", type="operation_requested"))
    }
    assert actors == {(train, alice.name), (f"{train}@{bob.name}", bob.name)}


@pytest.mark.full
def test_a_job_that_starts_while_the_server_is_away_gets_its_own_name_later(lab, users):
    (alice, bob), train, admin = users, f"train-{secrets.token_hex(4)}", api(lab)
    alice.ranksnap("run", "--job", train, "--detach", "--", "sleep", "600")
    lab.services.stop("server")
    try:
        assert "starts anyway" in bob.ranksnap("run", "--job", train, "--detach", "--", "sleep", "600").stderr
    finally:
        lab.up()
    bob.ranksnap("checkpoint", train, "--stop", "--wait", "5m")
    assert [admin.job(f"{train}@{user.name}").state for user in users] == ["running", "stopped"]
    assert "node_left" not in {event.type for event in admin.events(EventFilter(job=f"{train}@{alice.name}"))}
    bob.ranksnap("restore", train, "--as", replica := f"{train}-replica")
    alice.ranksnap("run", "--job", replica, "--from", train, "--detach", "--", "sleep", "600")
    assert (admin.job(f"{replica}@{alice.name}").source, admin.job(f"{replica}@{bob.name}").source.job) == (
        None,
        f"{train}@{bob.name}",
    )


@pytest.mark.full
def test_a_restore_gives_a_user_no_group_that_they_have_left(lab):
    train = f"train-{secrets.token_hex(4)}"
    with logged_in(lab, "n1", 4333, groups=[5]) as before, logged_in(lab, "n1", 4333) as after:
        before.ranksnap("run", "--job", train, "--detach", "--", "sleep", "600")
        after.ranksnap("checkpoint", train, "--stop", "--wait", "5m")
        assert "ran in group 5, which you are not in" in after.ranksnap("restore", train, check=False).stderr
        before.ranksnap("restore", train)
        after.ranksnap("kill", train)
