import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def rhea(tmp_path):
    """Runs the program in fp32, with tmp_path/run as its dump folder, and returns what it printed."""

    def run(command, *arguments, ranks=1, status=0):
        program = Path(os.environ.get("RHEA_BUILD_DIR", ROOT / "build")) / "rhea"
        common = [f"--job.dump_folder={tmp_path / 'run'}", "--training.mixed_precision_param=float32"]
        result = subprocess.run(
            [ROOT / "scripts/launch.sh", program, command, *common, *arguments],
            env={**os.environ, "NGPU": str(ranks)},
            capture_output=True,
            check=False,
        )
        output = (result.stdout + result.stderr).decode(errors="replace")
        assert result.returncode == status, output
        return output

    return run
