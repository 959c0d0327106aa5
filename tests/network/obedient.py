"""A job of `jobs/obedient.py`."""

import itertools
import json
from textwrap import dedent

from tests.cluster import wait_until
from tests.exchange import JOBS, LabJob


class Member:
    def __init__(self, folder):
        self.folder = folder
        self._turns = itertools.count()
        folder.mkdir()

    def begin(self, code):
        turn = next(self._turns)
        (self.folder / "next").write_text(dedent(code))
        (self.folder / "next").replace(self.folder / f"order{turn}")
        return self.folder / f"value{turn}"

    def __call__(self, code):
        wait_until((value := self.begin(code)).exists, f"the value of {code}")
        return json.loads(value.read_text())


class Obedient(LabJob):
    def start(self, *nodes):
        script = self.cluster.put(JOBS / "obedient.py")
        self.members = [Member(self.folder / node) for node in nodes]
        self.cluster.start(self.name, {node: ["python3", script, self.folder / node] for node in nodes})
        assert [member("1") for member in self.members] == [1] * len(nodes)
        return self

    def move(self, **node_map):
        return self.do("migrate", node_map=node_map)
