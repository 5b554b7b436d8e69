#!/usr/bin/env python3
"""Draws one metric of several runs from their metrics.jsonl, and prints the figure that each run ends on."""

import argparse
import json
import math
import re
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

WINDOW = 20
EVALUATED = re.compile(r"(^|[/_])(val_|(acc|acc_norm|perplexity)/)")


@dataclass
class Series:
    values: dict[int, float]  # By step. The log has null, and this NaN, for a value that was not finite.
    is_dense: bool  # Whether most logged steps have it.


def read_series(path: Path, metric: str) -> Series:
    lines = path.read_text(encoding="utf-8-sig").split("\n")
    records: list[dict[str, float]] = []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line)
            while records and records[-1]["step"] > record["step"]:  # The run went back to a checkpoint.
                records.pop()
            records.append(record | {"step": record["step"]})
        except (ValueError, KeyError, TypeError) as error:
            if line.strip() and number < len(lines):  # A running job's last line may be incomplete.
                raise ValueError(f"line {number} is not a JSON object with a step") from error
    values = {int(record["step"]): record[metric] for record in records if metric in record}
    if not values:
        names = dict.fromkeys(name for record in records for name in record)
        raise ValueError(f"it has no {metric!r}; it has {', '.join(names) or 'no steps'}")
    if not all(isinstance(value, int | float | None) for value in values.values()):
        raise ValueError(f"its {metric!r} is not a number")
    is_dense = 2 * len(values) > len({record["step"] for record in records})
    return Series({step: math.nan if value is None else value for step, value in values.items()}, is_dense)


def running_means(values: list[float], window: int) -> list[float]:
    """A value that is not finite stays as it is, so that it shows, but it does not spoil the means after it."""
    return [
        statistics.fmean(filter(math.isfinite, values[max(0, end - window) : end])) if math.isfinite(value) else value
        for end, value in enumerate(values, 1)
    ]


def names_of(files: list[Path]) -> list[str]:
    """The shortest end of each run's path that tells it from the others."""
    paths = [file.absolute() if ".." not in file.parts else file.resolve() for file in files]
    runs = [(path.parent if path.name == "metrics.jsonl" else path.with_suffix("")).parts for path in paths]
    names = []
    for path, run in zip(paths, runs, strict=True):
        others = [other for other_path, other in zip(paths, runs, strict=True) if other_path != path]
        ends = (run[-count:] for count in range(1, len(run) + 1))
        end = next((end for end in ends if all(other[-len(end) :] != end for other in others)), path.parts)
        names.append(str(Path(*end)))
    return names


def rounded(value: float, decimals: int) -> str:
    """A small value, such as a learning rate, keeps its digits."""
    return f"{value:.{decimals}g}" if 0 < abs(value) < 0.1 else f"{value:.{decimals}f}"


def draw(runs: list[tuple[str, Series]], metric: str, window: int, top: float | None) -> Figure:
    figure = Figure(figsize=(7, 3.6), dpi=110, layout="constrained")
    axes = figure.subplots()
    ends_differ = len({max(series.values) for _, series in runs}) > 1
    labels = []
    for number, (name, series) in enumerate(runs):
        means = running_means(list(series.values.values()), window)
        style = ("-", "--", ":", "-.")[number // 10 % 4]  # There are ten colours.
        axes.plot(list(series.values), means, linestyle=style, linewidth=1.2, marker="o" if len(means) == 1 else "")
        labels.append(f"{name}: {rounded(means[-1], 3)}" + f" at step {max(series.values)}" * ends_differ)
        print(f"{name}\t{rounded(means[-1], 4)}")
        if lost := sum(not math.isfinite(value) for value in series.values.values()):
            print(f"{name}: {lost} values are not finite, and are in no mean", file=sys.stderr)
    axes.set(xlabel="step", ylabel=metric if window == 1 else f"{metric}, mean of up to {window} logged steps")
    if top is not None:
        axes.set_ylim(axes.dataLim.ymin - 0.04 * (top - axes.dataLim.ymin), top)
    axes.grid(alpha=0.3)
    # The labels are set afterwards, since a legend leaves out those that start with an underscore.
    legend = axes.legend(axes.lines, ["run"] * len(runs), ncols=1 + len(runs) // 8)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="dump folders or metrics files")
    parser.add_argument("--metric", default="loss")
    parser.add_argument(
        "--window",
        type=int,
        help=f"logged steps in each running mean (default: {WINDOW}, but 1 for validation and occasional metrics)",
    )
    parser.add_argument("--top", type=float, help="upper limit of the vertical axis")
    parser.add_argument("--output", type=Path, default=Path("plot.png"))
    args = parser.parse_args()
    if args.window is not None and args.window < 1:
        parser.error("--window must be at least 1")

    files = [run / "metrics.jsonl" if run.is_dir() else run for run in args.runs]
    runs = []
    for name, file in zip(names_of(files), files, strict=True):
        try:
            runs.append((name, read_series(file, args.metric)))
        except (OSError, ValueError) as error:
            parser.exit(2, f"{file}: {error}\n")
    # A mean takes the noise of single batches out. Over validations, it would only mix in the scores of earlier models.
    is_noisy = not EVALUATED.search(args.metric) and all(series.is_dense for _, series in runs)
    try:
        with matplotlib.rc_context({"text.parse_math": False}):  # A dollar sign in a name is not a formula.
            figure = draw(runs, args.metric, args.window or (WINDOW if is_noisy else 1), args.top)
            args.output.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(args.output)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{args.output}: {error}\n")
    parser.exit(0, f"The plot is in {args.output}\n")


if __name__ == "__main__":
    main()
