"""Runs `doctor --trial`, and looks at what it leaves."""

import json
from contextlib import contextmanager, suppress

import psutil

from ranksnap.api.client import Client
from ranksnap.model.trial import STAGES
from tests.cluster import Result

ALL_PASSED = dict.fromkeys(STAGES, "passed")
NOT_TRIED = dict.fromkeys(STAGES, "not tried")
ON_ONE_NODE = ALL_PASSED | {"swap": "not tried"}
ALWAYS = ("the job runs", "host memory", "TCP", "TCP, new connection")
SMALL = ("--gpu-mib", 8)


class Running:
    """A trial's command, while it runs."""

    def __init__(self, cluster, command, report):
        self.cluster, self.command, self.file = cluster, command, report
        self.name = self.await_line("has begun").split()[0]

    def await_line(self, words):
        said = []
        while words not in (line := self.command.stderr.readline()):
            assert line, "".join(said) + self.command.stdout.read()
            said.append(line)
        return line

    def finish(self):
        output, errors = self.command.communicate(timeout=1200)
        print(errors, output)
        self.report = json.loads(self.file.read_text())
        self.rows = {row["check"]: row for row in self.report["trial"]["rows"]}
        self.results = {check: row["results"] for check, row in self.rows.items()}
        return Result([], self.command.returncode, output, errors)

    def processes(self):
        """On this machine, with ranksnap or without."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.cmdline()[1:3] == ["-Pm", "ranksnap.node.trial"] and any(
                    parent.environ().get("RANKSNAP_NODE_DIR", "").startswith(f"{self.cluster.home}/")
                    for parent in process.parents()[:-1]
                ):
                    found.append(process)
        return found

    def ranks(self):
        return [process for process in self.processes() if not process.children()]

    def is_cleaned_up(self):
        endpoints = self.cluster.services.endpoints
        with Client(endpoints.api, endpoints.token) as api:
            return not (
                any(job.live or job.operation for job in api.jobs() if job.name == self.name)
                or list(api.checkpoints(self.name))
                or self.processes()
                or list(self.cluster.home.glob(f"**/trials/{self.name}"))
            )


@contextmanager
def trial(cluster, nodes, folder, *options, **keywords):
    report = folder / "report.json"
    with cluster.spawn("doctor", "--trial", nodes, "--report", report, *options, **keywords) as command:
        try:
            yield Running(cluster, command, report)
        finally:
            command.kill()
