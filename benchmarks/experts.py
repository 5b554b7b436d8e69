#!/usr/bin/env python3
"""Times one sparse layer with its routing, forward and backward, beside SonicMoE if that is installed."""

import importlib
import importlib.util

import torch
from optimizer_step import replay_milliseconds, rhea_times

TOKENS = 16_384
# dim, experts, top k, and an expert's hidden units, as in experts.cpp.
LAYERS = {"745m": (1024, 32, 4, 512), "30b-a3b": (2048, 128, 8, 768)}
# A tile's rows and columns, and whether two warpgroups take turns. Trying all of SonicMoE's takes many minutes.
TILES = [(128, 128, True), (128, 192, True), (192, 128, True), (128, 256, False), (256, 128, False), (256, 192, False)]


def narrow_the_search(tiles: list[tuple[int, int, bool]]) -> None:
    """Each of SonicMoE's products then takes the fastest of these tiles."""
    products = importlib.import_module("quack.gemm_interface")
    for tuner in (products.gemm_tuned, products.gemm_gated_tuned, products.gemm_dgated_tuned):
        tuner.configs = [
            choice
            for choice in tuner.configs
            for c in [choice.kwargs["config"]]
            if (c.tile_m, c.tile_n, c.pingpong) in tiles
            and (c.device_capacity, c.cluster_m, c.swap_ab) == (9, 2, False)
        ]


def time_peer(dim: int, experts: int, top_k: int, hidden: int) -> float:
    sonicmoe = importlib.import_module("sonicmoe")
    swiglu = sonicmoe.enums.ActivationType.SWIGLU
    layer = sonicmoe.MoE(experts, top_k, dim, hidden, swiglu, add_bias=False, std=0.02).to("cuda", torch.bfloat16)
    x = torch.randn(TOKENS, dim, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    grad = torch.randn_like(x)

    def step() -> None:  # The layer's own forward() would add a balance loss, which rhea's does not take here.
        first, second = (part.weight.permute(1, 2, 0) for part in (layer.c_fc, layer.c_proj))
        stream = torch.cuda.current_stream().cuda_stream
        y = sonicmoe.moe_TC_softmax_topk_layer(x, layer.router.weight, first, None, second, None, top_k, stream, swiglu)
        torch.autograd.grad(y[0], [x, *layer.parameters()], grad)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return replay_milliseconds(graph)


def main() -> None:
    has_peer = importlib.util.find_spec("sonicmoe") is not None
    if has_peer:
        narrow_the_search(TILES)
    print("| Layer | rhea, ms | SonicMoE, ms |\n|---|---|---|")
    for name, value in rhea_times("experts").items():
        peer = f"{time_peer(*LAYERS[name]):.2f}" if has_peer else "not installed"
        print(f"| `{name}` | {value:.2f} | {peer} |", flush=True)


if __name__ == "__main__":
    main()
