import os
import subprocess

import pytest
import torch
from helpers import BUILD, IDS, ROOT, load
from safetensors.torch import load_file


@pytest.fixture
def rhea(tmp_path):
    """Runs the program in fp32, with tmp_path/run as its dump folder, and returns what it printed."""

    def run(command, *arguments, ranks=1, status=0):
        common = [f"--job.dump_folder={tmp_path / 'run'}", "--training.mixed_precision_param=float32"]
        result = subprocess.run(
            [ROOT / "scripts/launch.sh", BUILD / "rhea", command, *common, *arguments],
            env={**os.environ, "NGPU": str(ranks)},
            capture_output=True,
            check=False,
        )
        output = (result.stdout + result.stderr).decode(errors="replace")
        assert result.returncode == status, output
        return output

    return run


@pytest.fixture
def assert_same_logits(rhea, tmp_path):
    def check(folder, *arguments):
        file = tmp_path / "logits.safetensors"
        file.unlink(missing_ok=True)
        rhea("generate", "--ids", *map(str, IDS), f"--logits={file}", *arguments)
        expected = load(folder)(torch.tensor([IDS])).logits[0]
        torch.testing.assert_close(load_file(file)["logits"], expected, rtol=0, atol=1e-4 * expected.abs().max())

    return check
