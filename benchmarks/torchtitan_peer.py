"""Times torchtitan 0.2.2's own Trainer on one workload, and prints the result as JSON. train_step.py runs this.

torchtitan is set up as it is for multi-GPU runs: FSDP keeps fp32 masters and computes in bf16. Its batches wait in
pinned memory, so that it pays nothing for data. For the jobs of meshes.py, it runs as rank 0 over modelled links.
"""

import argparse
import dataclasses
import importlib.util
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

LLAMA_3 = {"n_heads": 32, "n_kv_heads": 8, "vocab_size": 128_256}
MODELS: dict[str, dict[str, Any]] = {
    "debug": {"dim": 256, "n_layers": 6, "n_heads": 16, "vocab_size": 2048},
    "160m": {"dim": 768, "n_layers": 12, "n_heads": 12, "vocab_size": 50_304},
    "1b": {**LLAMA_3, "dim": 2048, "n_layers": 16, "ffn_dim_multiplier": 1.5},
    "8b-slice": {**LLAMA_3, "dim": 4096, "n_layers": 8, "ffn_dim_multiplier": 1.3, "multiple_of": 1024},
    "1b-x8": {**LLAMA_3, "dim": 2048, "n_layers": 16, "ffn_dim_multiplier": 1.5},
    "8b-x8": {"n_layers": 32, "vocab_size": 128_256},
    "70b-x256": {"n_layers": 16, "vocab_size": 128_256},
    "moe": {"dim": 1024, "n_layers": 12, "n_heads": 8, "n_kv_heads": 4, "vocab_size": 50_304, "moe_inter_dim": 512},
    "gpt-oss-slice": {"n_layers": 2, "vocab_size": 201_088},
    "deepseek-slice": {"n_layers": 4, "vocab_size": 102_400, "attn_type": "sdpa", "attn_mask_type": "causal"},
}
# torchtitan's model and flavor, for the workloads that change a few sizes of one.
FLAVORS = {
    "gpt-oss-slice": ("gpt_oss", "20b"),
    "deepseek-slice": ("deepseek_v3", "16B"),
    "8b-x8": ("llama3", "8B"),
    "70b-x256": ("llama3", "70B"),
}
MESHES = {"70b-x256": {"parallelism.tensor_parallel_degree": 8, "activation_checkpoint.mode": "full"}}
UNTIMED_STEPS, WINDOW, WINDOWS = 7, 4, 5


def build_trainer(args: argparse.Namespace, folder: str) -> Any:
    if importlib.util.find_spec("datasets") is None:  # torchtitan imports it, but this benchmark never calls it.
        sys.modules["datasets"] = sys.modules["datasets.distributed"] = mock.MagicMock()
    from torchtitan.config import ConfigManager
    from torchtitan.distributed import ParallelDims
    from torchtitan.models.moe import MoEArgs
    from torchtitan.protocols.train_spec import get_train_spec, register_train_spec
    from torchtitan.train import Trainer

    class AlwaysSharded(ParallelDims):
        """On one rank, torchtitan would otherwise drop FSDP for autocast."""

        fsdp_enabled = True

        def _mesh_exist(self, name: str, degree: int) -> bool:
            return name == "fsdp" or bool(super()._mesh_exist(name, degree))

    arguments = MODELS[args.workload]
    if args.workload == "moe":
        routing = {"score_func": "softmax", "route_norm": True, "score_before_experts": False}
        arguments |= {
            "moe_enabled": True,
            "moe_args": MoEArgs(num_experts=32, num_shared_experts=0, top_k=4, **routing),
        }
    name, flavor = FLAVORS.get(args.workload, ("qwen3" if args.workload == "moe" else "llama3", None))
    spec = get_train_spec(name)
    defaults = spec.model_args[flavor] if flavor else type(spec.model_args["debugmodel"])()
    spec.model_args = {"workload": dataclasses.replace(defaults, **arguments)}
    spec.build_dataloader_fn = None
    spec.build_tokenizer_fn = None
    register_train_spec("benchmark", spec)
    settings = {
        "job.dump_folder": folder,
        "model.name": "benchmark",
        "model.flavor": "workload",
        "training.local_batch_size": args.batch,
        "training.global_batch_size": args.sequences,
        "training.seq_len": args.length,
        "metrics.log_freq": 10_000,
        "activation_checkpoint.mode": "none",
    } | MESHES.get(args.workload, {})
    if (ranks := int(os.environ["WORLD_SIZE"])) > 1:
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=ranks)
        settings |= {
            "debug.seed": 1,
            "optimizer.lr": 1e-6,
        }  # No other rank is there to ask, and gradients mean nothing.
    flags = [f"--{key}={value}" for key, value in settings.items()] + (["--compile.enable"] if args.compile else [])
    if args.float8:
        flags += ["--model.converters=quantize.linear.float8", "--quantize.linear.float8.filter_fqns=output"]
    with mock.patch("torchtitan.train.ParallelDims", AlwaysSharded):
        return Trainer(ConfigManager().parse_args(flags))


def report_steps(step: Callable[[], None]) -> None:
    is_rehearsal = int(os.environ.get("WORLD_SIZE", "1")) > 1  # Its steps are long.
    untimed, window, windows = (3, 2, 3) if is_rehearsal else (UNTIMED_STEPS, WINDOW, WINDOWS)
    marks = []
    for steps in [untimed] + [window] * windows:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
        marks.append(time.perf_counter())
    step_ms = statistics.median(1000 * (end - start) / window for start, end in itertools.pairwise(marks))
    print(json.dumps({"step_ms": step_ms, "peak_gib": torch.cuda.max_memory_allocated() / 2**30}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=MODELS)
    parser.add_argument("batch", type=int)
    parser.add_argument("length", type=int)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--float8", action="store_true")
    parser.add_argument("--sequences", type=int, default=-1)
    args = parser.parse_args()

    rows = torch.randint(MODELS[args.workload]["vocab_size"], (32, args.batch, args.length + 1))
    rows[..., :-1] %= MODELS[args.workload]["vocab_size"] // int(os.environ["WORLD_SIZE"])  # As `rhea rehearse` does.
    inputs, labels = rows[..., :-1].contiguous().pin_memory(), rows[..., 1:].contiguous().pin_memory()
    batches = (({"input": inputs[i]}, labels[i]) for i in itertools.cycle(range(len(rows))))
    with tempfile.TemporaryDirectory() as folder:
        trainer = build_trainer(args, folder)
        trainer.tokenizer = mock.MagicMock()  # FlexAttention's causal masks demand one, and do not use it.
        trainer.step = 1  # Step 1 would log, and that needs torchtitan's own data loader.

        def step() -> None:
            trainer.step += 1
            trainer.train_step(batches)

        report_steps(step)
        if not all(weight.to_local().isfinite().all() for weight in trainer.model_parts[0].parameters()):
            sys.exit("the weights are not finite, and products of such values run too fast to be timed")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
