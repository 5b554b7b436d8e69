#!/usr/bin/env python3
"""Plots the final loss against the learning rate for Llamas of several widths under muP, whose base is the narrowest.

The rates are factors of two around each config's own. Arguments that this script does not know go to rhea.
"""

import argparse
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from matplotlib.figure import Figure
from tune_lr import final_loss


def sizes(section: str, width: int, head_size: int) -> list[str]:
    values = {"dim": width, "n_heads": width // head_size, "n_kv_heads": width // head_size, "ffn_dim": 3 * width}
    return [f"--{section}.{key}={value}" for key, value in values.items()]


def sweep(config: Path, width: int, args: argparse.Namespace, overrides: list[str]) -> dict[float, float]:
    middle = float(re.findall(r"^  lr: (\S+)", config.read_text(), re.MULTILINE)[0])
    rates = [middle * 2**power for power in range(args.powers[0], args.powers[1] + 1)]
    shape = sizes("model", width, args.head_size) + sizes("mup.base", min(args.widths), args.head_size)

    def loss_at(lr: float) -> float:
        return final_loss(config, lr, args.output / f"{config.stem}-{width}-{lr:g}", shape + overrides)

    with ThreadPoolExecutor(args.jobs) as pool:
        return dict(zip(rates, pool.map(loss_at, rates), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("configs", nargs="+", type=Path)
    parser.add_argument("--widths", nargs="+", type=int, default=[256, 512, 1024])
    parser.add_argument("--head-size", type=int, default=64)
    parser.add_argument("--powers", nargs=2, type=int, default=[-1, 3], help="the lowest and highest power of two")
    parser.add_argument("--output", type=Path, default=Path("outputs/transfer"))
    parser.add_argument("--jobs", type=int, default=1, help="runs at one time")
    args, overrides = parser.parse_known_args()

    figure = Figure(figsize=(3.6 * len(args.configs), 3.2), dpi=110, layout="constrained")
    print("| Config | Width | Best rate | Rates tried |\n|---|---|---|---|")
    for config, axes in zip(args.configs, figure.subplots(1, len(args.configs), squeeze=False)[0], strict=True):
        for width in args.widths:
            losses = sweep(config, width, args, overrides)
            tried = ", ".join(f"{lr:g}: {loss:.3f}" for lr, loss in losses.items())
            print(f"| `{config.stem}` | {width} | {min(losses, key=losses.__getitem__):g} | {tried} |", flush=True)
            axes.semilogx(list(losses), list(losses.values()), "o-", base=2, label=f"width {width}")
        axes.set(title=config.stem, xlabel="optimizer.lr", ylabel="final loss")
        axes.legend()
    figure.savefig(args.output / "transfer.png")


if __name__ == "__main__":
    main()
