"""The commands on a real job."""

JOB = ["sh", "-c", "printf 'ready \\033[1m\\n'; exec sleep 1000"]


def test_each_command_reports_what_it_did(lab):
    lab.start("shown", dict.fromkeys(["n1", "n2"], JOB))
    lab.wait_for_log("shown", "ready", count=2)
    logs = lab.ranksnap("logs", "shown")
    assert logs.stdout == "ready \x1b[1m\n" * 2
    assert sorted(logs.stderr.splitlines()) == ["==> n1 <==", "==> n2 <=="]

    assert lab.ranksnap("checkpoint", "shown", "--dry-run", "--json").json["checkpoint"] is None
    report = lab.ranksnap("checkpoint", "shown", "--stop", "--max-pause", "5m").stdout
    for words in (
        "succeeded in",
        "dump",
        "n1, n2",
        "pause:",
        "new in the store",
        "bandwidth:",
        "/workflows/",
    ):
        assert words in report
    listing = lab.ranksnap("ls", "shown", "--json").json
    (saved,) = (checkpoint["id"] for checkpoint in listing["checkpoints"])
    assert listing["jobs"][0]["state"] == "stopped"
    assert lab.ranksnap("show", saved).stdout.startswith(report.partition("Temporal UI")[0])

    restored = lab.ranksnap("restore", saved, "--map", "n1=n3", "--json").json
    assert (restored["state"], restored["checkpoint"]) == ("succeeded", saved)
    assert "running, 2 of 2 nodes live" in lab.ranksnap("show", "shown").stdout
    lineage = lab.ranksnap("audit", "lineage", "shown", "--json").json
    assert [(link["kind"], link["parent"], sorted(link["nodes"])) for link in lineage] == [
        ("start", None, ["n1", "n2"]),
        ("checkpoint", None, ["n1", "n2"]),
        ("restore", saved, ["n2", "n3"]),
    ]

    lab.ranksnap("kill", "shown")
    lab.ranksnap("rm", saved)
    (row,) = lab.ranksnap("ls", "shown").stdout.splitlines()[1:]
    assert row.split()[:2] == ["shown", "killed"]
    assert f"{saved} has been removed" in lab.ranksnap("show", saved).stdout
