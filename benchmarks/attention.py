#!/usr/bin/env python3
"""Times forward and backward of one layer's causal attention in bf16: rhea beside compiled FlexAttention.

Both are replayed as CUDA graphs, on the same documents. FlexAttention's block mask is built beforehand, and so are
rhea's document bounds. rhea's second choice is cuDNN, or LibTorch's kernels for documents.
"""

from collections.abc import Callable

import torch
from optimizer_step import replay_milliseconds, rhea_times
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

# Batch, length, heads, key/value heads, head size, value size.
SHAPES = {
    "160m": (32, 1024, 12, 12, 64, 64),
    "1b": (8, 2048, 32, 8, 64, 64),
    "8b": (1, 8192, 32, 8, 128, 128),
    "moe": (8, 2048, 8, 4, 128, 128),
    "wide": (1, 8192, 16, 4, 256, 256),
    "latent": (1, 8192, 16, 16, 192, 128),
}
MEAN_LENGTH, WINDOW = 500, 1024
Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def document_numbers(batch: int, length: int) -> Tensor:
    """Draws as std::minstd_rand does in main.cpp."""
    state, is_first = 1, []
    for _ in range(batch * length):
        state = state * 48_271 % (2**31 - 1)
        is_first.append(state % MEAN_LENGTH == 0)
    return torch.tensor(is_first, device="cuda").view(batch, length).cumsum(1)


def rules_of(name: str) -> dict[str, Rule]:
    numbers = document_numbers(*SHAPES[name][:2])
    rules: dict[str, Rule] = {
        "plain": lambda _b, _h, i, j: i >= j,
        "documents": lambda b, _h, i, j: (i >= j) & (numbers[b, i] == numbers[b, j]),
    }
    if name == "8b":
        rules["window"] = lambda _b, _h, i, j: (i >= j) & (i - j < WINDOW)
    return rules


def time_flex(name: str, rule: Rule) -> float:
    batch, length, heads, kv_heads, size, value_size = SHAPES[name]
    mask = create_block_mask(rule, batch, None, length, length)
    torch.compiler.reset()
    attend = torch.compile(flex_attention, dynamic=False)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        grad, *inputs = (
            torch.randn(batch, length, count, channels, device="cuda", dtype=torch.bfloat16)
            .transpose(1, 2)
            .requires_grad_()
            for count, channels in ((heads, value_size), (heads, size), (kv_heads, size), (kv_heads, value_size))
        )

    def passes() -> None:
        torch.autograd.grad(attend(*inputs, block_mask=mask, enable_gqa=True), inputs, grad)

    with torch.cuda.stream(stream):
        passes()
    with torch.cuda.graph(graph, stream=stream):
        passes()
    return replay_milliseconds(graph)


def main() -> None:
    ours = rhea_times("attention")
    print("| Shape | Keys | rhea, ms | Its second choice | FlexAttention |\n" + "|---" * 5 + "|")
    for name in SHAPES:
        for keys, rule in rules_of(name).items():
            first, second = ours[f"{name}, {keys}"], ours[f"{name}, {keys}, other"]
            print(f"| `{name}` | {keys} | {first:.3f} | {second:.3f} | {time_flex(name, rule):.3f} |", flush=True)
    for name in ("8b at 32768", "8b at 131072"):
        print(f"{name} with documents: {ours[f'{name}, documents']:.1f} ms, {ours[f'{name}, peak GiB']:.1f} GiB")


if __name__ == "__main__":
    main()
