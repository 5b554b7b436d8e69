#!/usr/bin/env python3
"""Times a model of transformers: on rhea's port of it, through model.name: transformers, and in plain PyTorch.

Each way runs in a process of its own. `start_s` is from that process's start to the end of its first graph's step; run
the benchmark twice to see it with torch.compile's cache filled. The peer compiles each block, takes Liger's fused loss
(pip install liger-kernel), and keeps fp32 master weights for a fused AdamW. For Qwen3.5 it needs fla-core too, which
recurrent.py tells about.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

STARTED = time.perf_counter()
KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "qwen3-0.6b": ("qwen3", (1024, 3072, 28, 16, 8), {"vocab_size": 151_936, "tie_word_embeddings": True}),
    "qwen3.5-0.8b": (
        "qwen3_5_text",
        (1024, 3584, 24, 8, 2),
        {"linear_num_value_heads": 16, "tie_word_embeddings": True},
    ),
    "olmoe-slice": ("olmoe", (2048, 1024, 3, 16, 16), {"vocab_size": 50_304}),  # Of OLMoE-1B-7B's 16 layers.
}
WAYS = ("built-in", "transformers", "peer")
UNTIMED, TIMED = 3, 8


def save_model(name: str, folder: Path) -> None:
    import torch
    import transformers

    kind, sizes, more = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **dict(zip(KEYS, sizes, strict=True)), **more)
    with torch.device("cuda"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def rheas_step(args: argparse.Namespace) -> Callable[[], object]:
    import rhea

    config = {
        "job": {"dump_folder": tempfile.mkdtemp(dir=args.folder.parent)},
        "model": {"name": "transformers"} if args.way == "transformers" else {},
        "checkpoint": {"enable": False, "initial_load_path": args.folder, "initial_load_in_hf": True},
        "training": {"dataset": "random", "local_batch_size": args.batch, "seq_len": args.length, "steps": 100},
        "compile": {"cuda_graph": True},
    }
    return rhea.Trainer(config, quiet=True).step


def peers_step(args: argparse.Namespace) -> Callable[[], object]:
    import torch
    import transformers
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    if args.model.startswith("qwen3.5"):
        import fla.ops.common.chunk_o

        fla.ops.common.chunk_o.TRITON_ABOVE_3_7_1 = True
    model = transformers.AutoModelForCausalLM.from_pretrained(args.folder, dtype=torch.bfloat16).cuda().train()
    for block in model.model.layers:
        block.compile(dynamic=False)
    copies = list(model.parameters())
    masters = [copy.detach().float() for copy in copies]
    adamw, loss = torch.optim.AdamW(masters, fused=True), LigerFusedLinearCrossEntropyLoss()

    def step() -> None:
        tokens, labels = torch.randint(model.config.vocab_size, (2, args.batch, args.length), device="cuda")
        hidden = model.model(tokens, use_cache=False)[0]
        gradients = torch.autograd.grad(loss(model.lm_head.weight, hidden.flatten(0, 1), labels.flatten()), copies)
        adamw.grad_scale = torch.nn.utils.get_total_norm(gradients).float().clamp(min=1)  # It divides by this.
        for master, gradient in zip(masters, gradients, strict=True):
            master.grad = gradient.float()
        adamw.step()
        adamw.zero_grad()
        with torch.no_grad():
            torch._foreach_copy_(copies, masters)

    return step


def time_one_way(args: argparse.Namespace) -> None:
    import torch

    step = peers_step(args) if args.way == "peer" else rheas_step(args)
    ends = []
    for _ in range(UNTIMED + TIMED):
        step()
        torch.cuda.synchronize()
        ends.append(time.perf_counter())
    seconds = statistics.median(ends[i] - ends[i - 1] for i in range(UNTIMED, len(ends)))
    figures = {"ms": 1000 * seconds, "gib": torch.cuda.max_memory_allocated() / 2**30, "start_s": ends[1] - STARTED}
    print(json.dumps({"model": args.model, "way": args.way} | {key: round(x, 1) for key, x in figures.items()}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--way", choices=WAYS, help="only this one, on the weights in --folder")
    parser.add_argument("--folder", type=Path)
    args = parser.parse_args()
    if args.way:
        return time_one_way(args)
    with tempfile.TemporaryDirectory() as folder:
        save_model(args.model, Path(folder, "model"))
        for way in WAYS if args.model.startswith("qwen3") else WAYS[1:]:
            subprocess.run([sys.executable, *sys.argv, f"--way={way}", f"--folder={folder}/model"], check=True)


if __name__ == "__main__":
    main()
