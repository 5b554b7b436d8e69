#!/usr/bin/env python3
"""Times SOAP's mean step on the 84 block matrices of the 160m model, refreshes included, beside those that pip offers.

Each peer runs if it is installed: heavyball, pytorch-optimizer and emerging-optimizers.
"""

import argparse
import importlib
import importlib.util
import time
from typing import Any

import torch
from optimizer_step import rhea_times

LAYER = [(768, 768)] * 4 + [(2048, 768), (2048, 768), (768, 2048)]
EVERY_TENTH = {"precondition_frequency": 10}
# The module, and the options that make it refresh as often as rhea. NVIDIA's refreshes in every step.
PEERS: dict[str, tuple[str, dict[str, Any]]] = {
    "heavyball": ("heavyball", EVERY_TENTH),
    "pytorch_optimizer": ("pytorch_optimizer", EVERY_TENTH),
    "emerging_optimizers": ("emerging_optimizers.soap.soap", {}),
}


def time_peer(name: str, layers: int, device: str, steps: int) -> float:
    module, options = PEERS[name]
    weights = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in LAYER * layers]
    grads = [torch.randn_like(weight) for weight in weights]
    if name == "heavyball":  # Its default also searches for product kernels, which takes minutes.
        vars(importlib.import_module("heavyball.utils"))["compile_mode"] = "default"
    optimizer = importlib.import_module(module).SOAP(weights, lr=3e-3, **options)

    def take(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            for weight, grad in zip(weights, grads, strict=True):
                weight.grad = grad.clone()  # Some peers overwrite it.
            optimizer.step()
        if not weights[-1].isfinite().all():  # This also waits for the device.
            raise SystemExit(f"{name}'s weights are not finite")
        return 1000 * (time.perf_counter() - start) / count

    take(12 if options else 2)
    return take(steps if options else 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    args = parser.parse_args()
    torch.set_float32_matmul_precision("high")
    print("| | ms |\n|---|---|")
    for name, value in rhea_times("soap").items():
        print(f"| rhea, {name} | {value:.1f} |", flush=True)
    for name in args.peers:
        result = f"{time_peer(name, 12, 'cuda', 20):.1f}" if importlib.util.find_spec(name) else "not installed"
        print(f"| {name} | {result} |", flush=True)


if __name__ == "__main__":
    main()
