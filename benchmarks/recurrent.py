#!/usr/bin/env python3
"""Times forward and backward of the gated delta rule in bf16, with the L2 norms: rhea beside flash-linear-attention.

Both are replayed as CUDA graphs. It needs fla-core, whose first call for each size compiles for minutes. Under Triton
3.6 fla-core refuses Hopper, for a wrong gradient. Only its time counts here, so that refusal is turned off.
"""

import sys

import fla.ops.common.chunk_o
import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from optimizer_step import replay_milliseconds, rhea_times

# Batch, length, key heads, their size, value heads, their size.
SHAPES = {
    "usual": (4, 4096, 16, 128, 16, 128),
    "long": (1, 32_768, 16, 128, 16, 128),
    "thin": (1, 32_768, 2, 128, 2, 128),
    "grouped": (2, 4096, 16, 128, 32, 128),
    "olmo": (2, 4096, 30, 96, 30, 192),
    "odd": (3, 1000, 5, 72, 5, 88),
}
fla.ops.common.chunk_o.TRITON_ABOVE_3_7_1 = True


def time_fla(name: str) -> float:
    batch, length, key_heads, key_size, value_heads, value_size = SHAPES[name]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream), torch.device("cuda"):
        q, k = torch.randn(2, batch, length, key_heads, key_size, dtype=torch.bfloat16)
        v, grad = torch.randn(2, batch, length, value_heads, value_size, dtype=torch.bfloat16)
        g, beta = torch.rand(2, batch, length, value_heads)
        inputs = [x.detach().requires_grad_() for x in (q, k, v, -0.1 * g, beta)]

    def passes() -> None:
        torch.autograd.grad(chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0], inputs, grad)

    with torch.cuda.stream(stream):
        passes()
    with torch.cuda.graph(graph, stream=stream):
        passes()
    return replay_milliseconds(graph)


def main() -> None:
    """The arguments name the shapes that fla-core takes too; by default, the first two."""
    print("| | rhea, ms | fla-core |\n|---|---|---|")
    for name, ours in rhea_times("recurrent").items():
        theirs = f"{time_fla(name):.3f}" if name in (sys.argv[1:] or ["usual", "long"]) else ""
        print(f"| {name} | {ours:.3f} | {theirs} |", flush=True)


if __name__ == "__main__":
    main()
