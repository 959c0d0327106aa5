"""`checkpoint --files-only`."""

import shutil

from tests.cluster import wait_until
from tests.node.script import Script

# An open device is among what a whole checkpoint cannot hold.
COUNT_STARTS = """
counter = os.open("/dev/kmsg", os.O_WRONLY)
os.makedirs("cache", exist_ok=True)
with open("cache/starts", "a") as starts:
    print(os.environ["RANKSNAP_MARK"], socket.gethostname(), file=starts)
"""


def test_only_the_included_files_are_saved_and_the_command_starts_afresh_on_another_node(lab, new_job):
    job = new_job(Script)
    job.start(COUNT_STARTS, options=["--include", job.folder / "cache"], env={"RANKSNAP_MARK": "kept"})
    assert job.attempt("checkpoint").state == "refused", "it is never chosen silently"

    saved = lab.ranksnap("checkpoint", job.name, "--files-only", "--stop", "--json").json
    assert [step["step"] for step in saved["steps"]] == ["preflight", "dump", "upload", "commit", "stop"]
    assert job.api.stored_checkpoint(saved["id"]).files_only
    assert not list(lab.home.glob(f"nodes/n1/jobs/{job.api.job(job.name).members[0].keeper}/criu.log"))
    shutil.rmtree(job.folder / "cache")
    (job.folder / "ready").unlink()

    assert "started afresh" in job.do("restore", node_map={"n1": "n3"}).warnings[0]
    wait_until((job.folder / "ready").exists, "the command to start")
    assert (job.folder / "cache/starts").read_text() == "kept n1\nkept n3\n"
    job.do("checkpoint", files_only=True)
    job.finish()


def test_with_nothing_included_it_is_refused(new_job):
    job = new_job(Script).start("")
    assert "--include PATH" in job.attempt("checkpoint", files_only=True).error
    job.finish()
