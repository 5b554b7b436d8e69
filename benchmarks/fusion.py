#!/usr/bin/env python3
"""Times forward and backward of four functions on 16,384 x 4,096 bf16: rhea::compile, torch.compile and eager.

All three are replayed as CUDA graphs, so the host's work does not count. rhea starts with an empty kernel cache.
"""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from optimizer_step import replay_milliseconds, rhea_times
from torch.nn.functional import gelu, layer_norm, silu

ROWS, COLUMNS = 16_384, 4096
MATRIX, VECTOR = (ROWS, COLUMNS), (COLUMNS,)
FUNCTIONS: dict[str, tuple[Callable[..., Any], list[tuple[int, ...]]]] = {
    "RMSNorm x SiLU": (lambda x, w: silu(x * (x.square().mean(-1, True) + 1e-5).rsqrt() * w), [MATRIX, VECTOR]),
    "LayerNorm": (lambda x, w, b: layer_norm(x, VECTOR, w, b), [MATRIX, VECTOR, VECTOR]),
    "GeGLU": (lambda x, up: gelu(x) * up, [MATRIX, MATRIX]),
    "Soft-capped softmax": (lambda x: (30 * (x / 30).tanh()).softmax(-1), [MATRIX]),
}


def time_pytorch(function: Callable[..., Any], shapes: list[tuple[int, ...]]) -> float:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
        grad = torch.randn(MATRIX, device="cuda", dtype=torch.bfloat16)
        for _ in range(3):
            torch.autograd.grad(function(*inputs), inputs, grad)
    with torch.cuda.graph(graph, stream=stream):
        torch.autograd.grad(function(*inputs), inputs, grad)
    return replay_milliseconds(graph)


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["RHEA_CACHE_DIR"] = cache
        ours = rhea_times("fusion")
    print("| Function | rhea, ms | torch.compile, ms | Eager, ms | rhea's first call, s |\n" + "|---" * 5 + "|")
    for name, (function, shapes) in FUNCTIONS.items():
        compiled, eager = time_pytorch(torch.compile(function), shapes), time_pytorch(function, shapes)
        print(
            f"| {name} | {ours[name]:.3f} | {compiled:.3f} | {eager:.3f} | {ours[f'{name}, first call'] / 1000:.2f} |"
        )


if __name__ == "__main__":
    main()
