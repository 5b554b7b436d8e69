"""What the tests of the Python package share."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("RHEA_BUILD_DIR", ROOT / "build"))
RULE = ROOT / "examples/python/my_muon.py"


def tiny(folder, **training):
    return {
        "job": {"dump_folder": folder},
        "model": {"dim": 32, "n_layers": 2, "n_heads": 4, "vocab_size": 67},
        "training": {"dataset": "random", "seq_len": 12, "local_batch_size": 2, "global_batch_size": 4, "steps": 4}
        | {"mixed_precision_param": "float32"}
        | training,
        "lr_scheduler": {"warmup_steps": 0, "decay_type": "constant"},
    }


def run_python(*arguments, ranks=1, status=0, **variables):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    path = f"{Path(__file__).parent}:{os.environ.get('PYTHONPATH', '')}"
    result = subprocess.run(
        [sys.executable, *launcher, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path} | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr
