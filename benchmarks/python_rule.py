#!/usr/bin/env python3
"""Times a step under a Muon in Python, beside the same ATen calls as a C++ plugin. It needs `import rhea`."""

import argparse
import statistics
import tempfile
from pathlib import Path

import rhea

ROOT = Path(__file__).resolve().parent.parent


def step_ms(config: Path, plugin: Path, rule: str, steps: int) -> float:
    """The median over windows of four steps, after eight untimed ones."""
    times: list[float] = []

    class Timer(rhea.Callback):
        def on_metrics(self, metrics: dict[str, float]) -> None:
            if metrics["step"] > 8:
                times.append(metrics["step_ms"])

    with tempfile.TemporaryDirectory() as folder:
        settings: dict[str, object] = {"job.plugins": plugin, "job.dump_folder": folder, "optimizer.name": rule}
        settings |= {"training.steps": 8 + steps, "metrics.log_freq": 4, "checkpoint.enable": False}
        with rhea.Trainer(config, settings, callbacks=[Timer()], quiet=True) as trainer:
            trainer.train()
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=ROOT / "train_configs/bench/160m.yaml")
    parser.add_argument("--plugin", type=Path, default=ROOT / "build/aten_muon.so")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    for _ in range(2):  # In turns, since a card slows down as it warms.
        native = step_ms(args.config, args.plugin, "aten_muon", args.steps)
        python = step_ms(args.config, ROOT / "examples/python/my_muon.py", "my_muon", args.steps)
        print(f"C++ plugin {native:.2f} ms, Python {python:.2f} ms: {python / native - 1:+.1%}")


if __name__ == "__main__":
    main()
