import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("RHEA_BUILD_DIR", ROOT / "build"))
IDS = [(7 * i * i + 3) % 259 for i in range(64)]
LABELS = torch.tensor([*IDS[1:], 5])


def python(*arguments, ranks=1, status=0):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    path = {"PYTHONPATH": f"{Path(__file__).parent}:{os.environ.get('PYTHONPATH', '')}"}
    command = [sys.executable, *launcher, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | path, capture_output=True, text=True, timeout=600)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def load(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model.requires_grad_(False)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value != "drop"}))


def gradient_step(folder):
    """One step on IDS that subtracts the gradient from each weight. AdamW's first step is lr * g / (|g| + eps)."""
    np.save(folder / "ids.npy", np.array([*IDS, 5]))
    data = [f"--training.dataset_path={folder / 'ids.npy'}", "--training.seq_len=64", "--training.local_batch_size=1"]
    rule = ["--optimizer.lr=1e8", "--optimizer.eps=1e8", "--optimizer.weight_decay=0", "--training.max_norm=0"]
    schedule = ["--training.steps=1", "--lr_scheduler.warmup_steps=0", "--lr_scheduler.decay_type=constant"]
    return [*data, *rule, *schedule, "--checkpoint.enable"]


def assert_close(gradients, named_weights):
    """A difference of two weights is exact only to their own rounding."""
    for name, weight in named_weights:
        limit = 2e-4 * weight.grad.abs().max() + 2**-23 * weight.abs().max() + 1e-8
        error = (gradients[name] - weight.grad).abs().max()
        assert error <= limit, f"{name} is off by {error:.1e}; its gradient reaches {weight.grad.abs().max():.1e}"
