"""The bytes that a job's checkpoint adds to the store, as a share of the first checkpoint of one rank."""

import tempfile
from itertools import count

from tests.cluster import Cluster, wait_until
from tests.exchange import JOBS, LabJob

_seeds = count()


class Weights(LabJob):
    """Each job has weights of its own, so that it can borrow none from an earlier one."""

    def __init__(self, lab, mib, nodes, ranks_each):
        super().__init__(lab)
        self._ranks = nodes * ranks_each
        command = ["python3", lab.put(JOBS / "weights.py"), self.folder, mib, ranks_each, next(_seeds)]
        lab.start(self.name, dict.fromkeys(lab.nodes[:nodes], command))
        self.order("start")

    def order(self, name):
        (self.folder / name).touch()
        wait_until(lambda: len(list(self.folder.glob(f"{name}.*"))) == self._ranks, name, 300)

    def growth(self, **options):
        before = self._stored()
        self.do("checkpoint", **options)
        return self._stored() - before

    def last_growth(self):
        """And then sees that what was stored restores."""
        added = self.growth(stop=True)
        self.do("restore")
        self.order("stop")
        return added

    def _stored(self):
        return sum(file.stat().st_size for file in self.cluster.home.glob("store/**/*") if file.is_file())


def measure(_repeats, mib=512):
    """Once, since no time is measured."""
    with tempfile.TemporaryDirectory() as home:
        lab, added = Cluster(home), {}
        try:
            job = Weights(lab.up("--nodes", 4), mib, 1, 1)
            first = job.growth()
            job.order("change-4")
            added["changed_in_4_runs"] = job.growth()
            job.order("change-16")
            added["changed_in_16_runs"] = job.last_growth()
            added["4_ranks_on_1_node"] = Weights(lab, mib, 1, 4).last_growth()
            added["4_ranks_on_4_nodes"] = Weights(lab, mib, 4, 1).last_growth()
        finally:
            lab.down()
    return {"mib": mib, "first_bytes": first} | {name: round(size / first, 4) for name, size in added.items()}
