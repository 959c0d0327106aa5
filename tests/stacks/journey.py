"""Takes a job of two nodes through two moves, and watches its connections from outside.

The job works in turns, as `programs/turns.py` describes: one before the moves, and one after each.
"""

import shutil
from pathlib import Path

from tests.cluster import wait_until
from tests.exchange import LabJob

PROGRAMS = Path(__file__).with_name("programs")
_SWAP = {"n1": "n2", "n2": "n1"}
"""Each old address then leads to the wrong part of the job."""
_AWAY = {"n1": "n3", "n2": "n4"}
"""And then to none."""
_ESTABLISHED = "01"
_TURN_SECONDS = 240


class Journey(LabJob):
    def __init__(self, cluster):
        super().__init__(cluster)
        shutil.copytree(PROGRAMS, self.folder, dirs_exist_ok=True)

    def options(self, programs, **variables):
        """For a command that runs in the job's folder, with that folder of programs first on its PATH."""
        return {"cwd": self.folder, "env": {"STACK": str(programs), **variables}}

    def start(self, programs, first, second, **variables):
        """The shell commands for n1 and n2."""
        commands = {
            node: ["sh", "-ec", f'PATH="$STACK:$PATH"; {script}']
            for node, script in {"n1": first, "n2": second}.items()
        }
        self.cluster.start(self.name, commands, **self.options(programs, **variables))

    def mpirun(self, programs, arguments):
        script = f'PATH="$STACK:$PATH" ranksnap mpirun --job {self.name} --detach -- {arguments}'
        self.cluster.exec("n1", "sh", "-ec", script, **self.options(programs))

    def travel(self):
        """Returns what the job printed."""
        self._take_turn(0)
        for turn, move in enumerate((_SWAP, _AWAY), 1):
            self.do("migrate", node_map=move)
            before = self._connections(*move.values())
            self._take_turn(turn)
            assert self._connections(*move.values()) - before, f"no new connection after move {turn}"
        (self.folder / "end").touch()
        wait_until(lambda: not self.api.job(self.name).live, "the job's end", _TURN_SECONDS)
        assert self.exit_codes() == [0, 0], self.output()
        return self.output()

    def _take_turn(self, turn):
        done = self.folder / f"done.{turn}"
        (self.folder / f"go.{turn}").touch()
        try:
            wait_until(lambda: done.exists() or self._has_ended(), timeout=_TURN_SECONDS)
        finally:
            assert done.exists(), f"turn {turn} did not end:\n{self.output()[-6000:]}"

    def _has_ended(self):
        return any(member.exit_code is not None for member in self.api.job(self.name).members)

    def _connections(self, one, other):
        """Those between the two nodes, as their kernels list them: by the addresses that are on the wire."""
        return self._established(one) & {(peer, local) for local, peer in self._established(other)}

    def _established(self, name):
        pid = next(node["pid"] for node in self.cluster.state["nodes"] if node["name"] == name)
        tables = (table.read_text().splitlines()[1:] for table in Path(f"/proc/{pid}/net").glob("tcp*"))
        rows = (line.split() for table in tables for line in table)
        # An IPv4 address and its port end an entry, also where that is mapped into IPv6.
        return {(row[1][-13:], row[2][-13:]) for row in rows if row[3] == _ESTABLISHED}
