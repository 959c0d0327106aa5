"""Where an operation's time goes: one bar for each measurement, and a stretch of it for each step."""

from matplotlib import colormaps
from matplotlib.figure import Figure

PAUSE = ("quiesce", "drain", "cuda-checkpoint", "dump", "resume")
RESTORE = ("check-target", "fetch", "restore", "connect", "release")


def bars(results):
    for bench in ("gpu", "cpu"):
        for case, figures in results.get(bench, {}).items():
            for kind, steps in figures.get("steps", {}).items():
                name, shown = ("pause", PAUSE) if kind == "checkpoint" else (kind, RESTORE)
                yield f"{bench.upper()}, {case}: {name}", {step: steps.get(step, 0) for step in shown}


def draw(results, file):
    if not (rows := dict(bars(results))):
        return
    figure = Figure(figsize=(9, 1.6 + 0.32 * len(rows)), layout="constrained")
    axes, ends = figure.subplots(), [0.0] * len(rows)
    for step, colour in zip(PAUSE + RESTORE, colormaps["tab10"].colors, strict=True):
        widths = [steps.get(step, 0) for steps in rows.values()]
        if any(widths):
            axes.barh(list(rows), widths, left=ends, label=step, color=colour)
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    axes.invert_yaxis()
    axes.set_xlabel("seconds, on the slowest node")
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(file, dpi=110)
