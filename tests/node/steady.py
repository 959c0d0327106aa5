"""A job of `jobs/steady.py`, under `run` processes that stay attached to it."""

from tests.cluster import wait_until
from tests.exchange import JOBS, LabJob


class Steady(LabJob):
    def __init__(self, cluster):
        super().__init__(cluster)
        self.script = cluster.put(JOBS / "steady.py")
        self.runs = []

    def run(self, node, part, *options, before=()):
        command = ["ranksnap", "run", "--job", self.name, *options, "--", "python3", self.script]
        self.runs.append(
            self.cluster.spawn(
                "lab", "exec", node, "--", *before, *command, self.folder, part, cwd=self.folder
            )
        )
        return self.runs[-1]

    def lines(self, kind, part):
        file = self.folder / f"{kind}.{part}"
        return file.read_text().split() if file.exists() else []

    def advance(self, *parts):
        for part in parts:
            before = len(self.lines("steps", part))
            wait_until(
                lambda part=part, before=before: len(self.lines("steps", part)) > before, "a step", 120
            )

    def end(self, code):
        (self.folder / "end.new").write_text(str(code))
        (self.folder / "end.new").rename(self.folder / "end")

    def result(self, part):
        """What the part prints if it has taken each step once, in one life."""
        steps = list(map(int, self.lines("steps", part)))
        assert self.lines("starts", part) == ["start"] and steps == list(range(1, len(steps) + 1))
        return f"{part} took {len(steps)} steps, which sum to {sum(steps)}\n"

    def operations(self):
        """Oldest first, once none is running."""
        wait_until(lambda: not self.api.job(self.name).operation, "the operation's end", 120)
        return list(self.api.operations(job=self.name))[::-1]

    def clean_up(self):
        for run in self.runs:
            with run:
                run.kill()
        super().clean_up()


def ending(run):
    """Its exit code, output and errors."""
    output, errors = run.communicate(timeout=180)
    return run.returncode, output, errors
