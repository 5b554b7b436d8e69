#!/usr/bin/env python3
"""Finds each config's best learning rate, with equal care for all.

A run's score is the mean loss of its last 20 steps, so the validation loss, if there is one, has no part in the choice.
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


def read_steps(folder: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def final_loss(config: Path, lr: float, folder: Path, overrides: list[str]) -> float:
    command = [str(PROGRAM), "train", f"--job.config_file={config}", f"--job.dump_folder={folder}"]
    command.append("--checkpoint.enable=false")
    result = subprocess.run([*command, f"--optimizer.lr={lr}", *overrides], capture_output=True, text=True, check=False)
    if "not finite" in result.stderr:
        return math.inf
    if result.returncode != 0:
        raise SystemExit(result.stderr)
    losses = [step["loss"] for step in read_steps(folder)[-20:]]
    return math.inf if None in losses else statistics.fmean(losses)


def tune(config: Path, output: Path, overrides: list[str]) -> None:
    best = float(re.findall(r"^  lr: (\S+)", config.read_text(), re.MULTILINE)[0])
    losses: dict[float, float] = {}
    while (untried := [lr for lr in (best, best * 2, best / 2) if lr not in losses]) and len(losses) < MOST_RUNS:
        losses[untried[0]] = final_loss(config, untried[0], output / f"{config.stem}-{untried[0]:g}", overrides)
        best = min(losses, key=losses.__getitem__)
    folder = output / f"{config.stem}-{best:g}"
    shutil.copy(folder / "metrics.jsonl", output / f"{config.stem}.jsonl")
    validation = read_steps(folder)[-1].get("val_loss", math.nan)
    tried = ", ".join(f"{lr:g}: {loss:.3f}" for lr, loss in sorted(losses.items()))
    print(f"| `{config.stem}` | {best:g} | {validation:.3f} | {tried} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("configs", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, default=Path("outputs/tuning"))
    parser.add_argument("--jobs", type=int, default=1, help="runs at one time")
    args, overrides = parser.parse_known_args()
    print("| Optimizer | Best rate | Validation loss | Rates tried |\n|---|---|---|---|")
    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(lambda config: tune(config, args.output, overrides), args.configs))


if __name__ == "__main__":
    main()
