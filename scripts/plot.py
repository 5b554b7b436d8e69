#!/usr/bin/env python3
"""Draws one metric of several runs from their metrics.jsonl, and prints each run's final mean."""

import argparse
import json
import math
import statistics
from pathlib import Path

from matplotlib.figure import Figure


def read_series(run: Path, metric: str) -> dict[int, float]:
    text = (run / "metrics.jsonl" if run.is_dir() else run).read_text()
    records = [json.loads(line) for line in text.split("\n")[:-1]]  # A running job's last line may be incomplete.
    series = {record["step"]: record[metric] for record in records if metric in record}
    if not series:
        raise ValueError(f"it has no {metric!r}; it has {', '.join(records[-1]) if records else 'no steps'}")
    return {step: math.nan if value is None else value for step, value in series.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="dump folders or metrics files")
    parser.add_argument("--metric", default="loss")
    parser.add_argument("--window", type=int, default=20, help="logged steps in each running mean")
    parser.add_argument("--top", type=float, help="upper limit of the vertical axis")
    parser.add_argument("--output", type=Path, default=Path("plot.png"))
    args = parser.parse_args()
    if args.window < 1:
        parser.error("--window must be at least 1")

    figure = Figure(figsize=(7, 3.6), dpi=110, layout="constrained")
    axes = figure.subplots()
    for number, run in enumerate(args.runs):
        try:
            series = read_series(run, args.metric)
        except (OSError, ValueError) as error:
            parser.exit(2, f"{run}: {error}\n")
        values = list(series.values())
        means = [statistics.fmean(values[max(0, end - args.window) : end]) for end in range(1, len(values) + 1)]
        name = run.resolve().name if run.is_dir() else run.stem
        style = "-" if number < 10 else "--"  # There are ten colours.
        axes.plot(list(series), means, style, linewidth=1.2, label=f"{name}: {means[-1]:.3f}".replace("$", r"\$"))
        print(f"{name}\t{means[-1]:.4f}")
    axes.set(xlabel="step", ylabel=f"{args.metric}, mean of {args.window} steps")
    if args.top is not None:
        axes.set_ylim(axes.dataLim.ymin - 0.04 * (args.top - axes.dataLim.ymin), args.top)
    axes.grid(alpha=0.3)
    axes.legend(ncols=1 + len(args.runs) // 8)
    try:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(args.output)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{args.output}: {error}\n")
    parser.exit(0, f"The plot is in {args.output}\n")


if __name__ == "__main__":
    main()
