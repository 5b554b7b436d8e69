#!/usr/bin/env python3
"""Times rhea's optimizers on the 112 block matrices of the 1b model, beside torch.optim.Muon and a plain copy."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

PROGRAM = Path(__file__).resolve().parent.parent / "build" / "rhea_bench"
SHAPES = 16 * [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048), (8192, 2048), (8192, 2048), (2048, 8192)]
WEIGHTS = sum(rows * columns for rows, columns in SHAPES)
BYTES_PER_WEIGHT = {"copy": 8, "multi_tensor_scale": 8, "multi_tensor_l2_norm": 4, "adamw": 30, "lion": 22}


def milliseconds(function: Callable[[], object], calls: int) -> float:
    windows = []
    for _ in range(6):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        torch.cuda.synchronize()
        windows.append(1000 * (time.perf_counter() - start) / calls)
    return statistics.median(windows[1:])


def replay_milliseconds(graph: torch.cuda.CUDAGraph) -> float:
    """In windows of 0.3 s, as rhea_bench takes them."""
    return milliseconds(graph.replay, round(300 / milliseconds(graph.replay, 1)))


def rhea_times(part: str) -> dict[str, float]:
    if not PROGRAM.exists():
        sys.exit(f"{PROGRAM} is not built yet: run ./run_tests.sh first")
    lines = subprocess.run([PROGRAM, part], stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    return {name: float(value) for name, value in (line.split(": ") for line in lines)}


def main() -> None:
    times = rhea_times("optimizers")
    source, target = torch.randn(2, WEIGHTS, device="cuda")
    times["copy"] = milliseconds(lambda: target.copy_(source), 100)
    weights = [torch.randn(shape, device="cuda", requires_grad=True) for shape in SHAPES]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    times["torch.optim.Muon"] = milliseconds(torch.optim.Muon(weights).step, 3)

    print("| | ms | Share of copy bandwidth |\n|---|---|---|")
    for name, value in times.items():
        share = BYTES_PER_WEIGHT.get(name, 0) / value / (BYTES_PER_WEIGHT["copy"] / times["copy"])
        print(f"| {name} | {value:.2f} | {f'{share:.0%}' if share else ''} |")


if __name__ == "__main__":
    main()
