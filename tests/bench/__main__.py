"""`./dev bench`: measures each figure beside its baseline, and writes JSON and a chart."""

import argparse
import json
import os
import platform
import sys
from importlib import import_module
from pathlib import Path

from ranksnap.toolchain import cuda_checkpoint
from tests.bench.gpu_pause import ROWS

BENCHES = {
    "gpu": "gpu_pause",
    "gate": "gpu_gate",
    "replicas": "first_token",
    "cpu": "cpu_pause",
    "forked": "forked_dump",
    "rehearsal": "rehearsal",
    "storage": "storage",
    "stream": "stream",
    "encryption": "encryption",
    "savings": "savings",
    "incremental": "incremental",
    "verbs": "verbs_instructions",
    "addresses": "addresses",
    "warm": "warm_start",
    "scale": "scale",
    "ledger": "ledger_queries",
    "rdma": "rdma_bandwidth",
}


def main():
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHES)}; by default all")
    parser.add_argument("--repeats", type=int, default=3, help="each timed figure is the median of this many")
    parser.add_argument("--gib", type=float, nargs="+", default=[16], help="the sizes for gpu")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="which parts of gpu, in order")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHES):
        parser.error(f"there is no benchmark {', '.join(unknown)}. Choose from {', '.join(BENCHES)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")

    options.out.mkdir(parents=True, exist_ok=True)
    results = {"machine": {"cores": os.cpu_count(), "kernel": platform.release(), "repeats": options.repeats}}
    for name in options.names or BENCHES:
        if name in ("gpu", "gate") and not cuda_checkpoint.has_driver():
            print(f"Skipping {name}: it needs an NVIDIA GPU.", file=sys.stderr)
            continue
        print(f"Measuring {name}", file=sys.stderr, flush=True)
        measure = import_module(f"tests.bench.{BENCHES[name]}").measure
        results[name] = measure(options.repeats, *([options.gib, options.rows] if name == "gpu" else []))
        print(json.dumps({name: results[name]}, indent=2), flush=True)
        (options.out / "bench.json").write_text(json.dumps(results, indent=2) + "\n")
    import_module("tests.bench.chart").draw(results, options.out / "time.png")
    print(f"Results are in {options.out}", file=sys.stderr)
    if failed := [row for row, figures in results.get("gpu", {}).items() if "error" in figures]:
        sys.exit(f"These could not be measured: {', '.join(failed)}")


if __name__ == "__main__":
    main()
