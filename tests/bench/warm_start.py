"""How soon the new pods of a Deployment answer, against its first pod, on the lab's real kubelets."""

import os
import statistics
import tempfile
import time
from contextlib import ExitStack, closing

from tests.cluster import Cluster
from tests.kubernetes import model
from tests.kubernetes.kubelets import PATIENCE, Kubelets


def _first_answers(kubelets, deployment, count, since, but=()):
    """The seconds until each new pod had answered, and what it said. Few tries, to spare the processors."""
    found = {}
    while len(found) < count:
        assert time.monotonic() - since < PATIENCE, "a pod never answered"
        for pod in deployment.pods():
            name = pod["metadata"]["name"]
            waiting = name not in (*found, *but) and pod["status"].get("podIP")
            if waiting and (answer := kubelets.ask(pod, model.PORT, "/", check=False)):
                found[name] = (time.monotonic() - since, answer)
        time.sleep(0.1)
    return found


def _run(kubelets):
    with kubelets.team(quiet=True) as team:
        deployment = model.Model(kubelets, team)
        ((first, (cold, answer)),) = _first_answers(kubelets, deployment, 1, time.monotonic()).items()
        deployment.saved(*deployment.ready(1))
        seconds, old = {"cold": cold}, [first]
        for figure, count in (("slowest of three at once", 3), ("one more", 1)):
            began = time.monotonic()
            deployment.scale(len(old) + count)
            new = _first_answers(kubelets, deployment, count, began, but=old)
            assert all(model.is_right(said, answer["start"]) for _, said in new.values())
            seconds[figure] = max(taken for taken, _ in new.values())
            old += new
            deployment.ready(len(old))
        return seconds


def measure(repeats):
    with ExitStack() as stack:
        kept = os.environ.get("RANKSNAP_TEST_KUBERNETES_LAB")
        lab = Cluster(kept or stack.enter_context(tempfile.TemporaryDirectory()))
        if not kept:
            stack.callback(lab.down)
        kubelets = stack.enter_context(closing(Kubelets(lab.up("--kubernetes"))))
        model.build(kubelets)
        runs = [_run(kubelets) for _ in range(repeats)]
    seconds = {figure: round(statistics.median(run[figure] for run in runs), 2) for figure in runs[0]}
    ratios = {
        figure: round(seconds["cold"] / taken, 1) for figure, taken in seconds.items() if figure != "cold"
    }
    return {"seconds": seconds, "times sooner": ratios}
