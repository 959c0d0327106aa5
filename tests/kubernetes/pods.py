"""Pods for the webhook to judge."""

import copy

RUN = ["/ranksnap/bin/ranksnap", "run"]
POD = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {"generateName": "test-", "labels": {"ranksnap.io/job": "train"}},
    "spec": {"containers": [{"name": "main", "image": "any", "command": ["python"]}]},
}


def pod(annotations=(), container=(), **spec):
    made = copy.deepcopy(POD)
    made["metadata"]["annotations"] = {
        f"ranksnap.io/{name}": value for name, value in dict(annotations).items()
    }
    made["spec"]["containers"][0].update(container)
    made["spec"].update(spec)
    return made


_TWO = [*POD["spec"]["containers"], {"name": "proxy", "image": "any"}]
REFUSED = (
    (pod(containers=_TWO), "container: main or proxy"),
    (pod({"container": "mian"}), "container: main"),
    (pod({"node": "2"}), "Did you mean nodes?"),
    (pod({"nodes": "99999"}), "from 1 to 65536"),
    (pod({"checkpoint-on": "KILL"}), "signals such as TERM"),
    (pod({"restore": "yes"}), "true or false"),
    *((pod({"every": time}), "a length of time") for time in ("1m --detach", "30M", "1h30", "0s")),
    (pod({"from": "../other"}), "a job of this namespace"),
    (pod({"warm-start": "yes"}), "true or false"),
    (pod({"warm-start": "true"}), "Remove ranksnap.io/job"),
    (pod({"wait": "5m"}), "needs ranksnap.io/restore"),
    (
        POD | {"metadata": {"name": "a", "labels": {"ranksnap.io/job": ""}}},
        "not a valid value for the label",
    ),
)
"""Each with words of its remedy."""
