#!/usr/bin/env python3
"""Finds each config's best learning rate, with equal care for all.

A run's score is its last validation loss, or without validation the mean loss of its last 20 steps.

From the config's own rate it doubles and halves until both neighbours of the best are worse. Arguments that this
script does not know go to rhea as overrides. Each best run's metrics end up in OUTPUT/<config>.jsonl.
"""

import argparse
import json
import math
import re
import shutil
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PROGRAM = Path(__file__).resolve().parent.parent / "build" / "rhea"
MOST_RUNS = 8


def final_loss(config: Path, lr: float, folder: Path, overrides: list[str]) -> float:
    command = [str(PROGRAM), "train", f"--job.config_file={config}", f"--job.dump_folder={folder}"]
    result = subprocess.run([*command, f"--optimizer.lr={lr}", *overrides], capture_output=True, text=True, check=False)
    if "not finite" in result.stderr:
        return math.inf
    if result.returncode != 0:
        raise SystemExit(result.stderr)
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()[-20:]]
    losses = [steps[-1]["val_loss"]] if "val_loss" in steps[-1] else [step["loss"] for step in steps]
    return math.inf if None in losses else statistics.fmean(losses)


def tune(config: Path, output: Path, overrides: list[str]) -> None:
    best = float(re.findall(r"^  lr: (\S+)", config.read_text(), re.MULTILINE)[0])
    losses: dict[float, float] = {}
    while (untried := [lr for lr in (best, best * 2, best / 2) if lr not in losses]) and len(losses) < MOST_RUNS:
        losses[untried[0]] = final_loss(config, untried[0], output / f"{config.stem}-{untried[0]:g}", overrides)
        best = min(losses, key=losses.__getitem__)
    shutil.copy(output / f"{config.stem}-{best:g}" / "metrics.jsonl", output / f"{config.stem}.jsonl")
    tried = ", ".join(f"{lr:g}: {loss:.3f}" for lr, loss in sorted(losses.items()))
    print(f"| `{config.stem}` | {best:g} | {losses[best]:.3f} | {tried} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("configs", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, default=Path("outputs/tuning"))
    parser.add_argument("--jobs", type=int, default=1, help="runs at one time")
    args, overrides = parser.parse_known_args()
    print("| Optimizer | Best rate | Loss | Rates tried |\n|---|---|---|---|")
    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(lambda config: tune(config, args.output, overrides), args.configs))


if __name__ == "__main__":
    main()
