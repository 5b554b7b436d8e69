"""Set-up on machines that have a GPU, with stand-ins for nvidia-smi, nvcc, pip and torch."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SETUP = Path(__file__).parents[2] / "scripts/setup.sh"


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def torch_for(cuda, folder):
    (folder / "share/cmake/Torch").mkdir(parents=True)
    (folder / "share/cmake/Torch/TorchConfigVersion.cmake").write_text('set(PACKAGE_VERSION "2.11.0")\n')
    (folder / "lib").mkdir()
    (folder / "lib/libc10_cuda.so").write_bytes(b"\0libcudart.so.%d\0" % cuda)
    return str(folder)


def call(root, nvcc, command, **variables):
    (root / "scripts").mkdir(exist_ok=True)
    shutil.copy(SETUP, root / "scripts")
    program(root / "bin/nvidia-smi", "[ $1 = --list-gpus ] && echo 'GPU 0: NVIDIA H100' || echo 9.0")
    program(root / "bin/nvcc", f"echo 'Cuda compilation tools, release {nvcc}, V{nvcc}.1'")
    program(root / "bin/python3", "true")
    program(root / ".venv/bin/pip", 'echo "pip $*"; exit "${PIP_STATUS:-0}"')
    environment = {"PATH": f"{root / 'bin'}:{os.environ['PATH']}", **variables}
    script = f"set -euo pipefail; source scripts/setup.sh; {command}"
    return subprocess.run(
        ["bash", "-c", script], cwd=root, env=environment, capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(("nvcc", "wheel"), [("12.4", "2.11.0+cu126"), ("12.9", "2.11.0+cu128"), ("13.0", "2.11.0\n")])
def test_the_torch_that_is_installed_matches_nvcc(tmp_path, nvcc, wheel):
    assert f"pip install --quiet torch=={wheel}" in call(tmp_path, nvcc, "install_torch").stderr


def test_without_a_matching_torch_it_says_what_to_install(tmp_path):
    done = call(tmp_path, "12.4", "install_torch", PIP_STATUS="1")
    assert done.returncode == 1
    assert "pip install torch==2.11.0+cu126 --index-url" in done.stderr


def test_a_torch_for_another_cuda_is_passed_over_or_refused(tmp_path):
    thirteen, twelve = torch_for(13, tmp_path / "thirteen"), torch_for(12, tmp_path / "twelve")
    both = f"{thirteen}:{twelve}"
    assert call(tmp_path, "12.4", "find_torch", CMAKE_PREFIX_PATH=both).stdout.strip() == twelve
    assert call(tmp_path, "12.4", "find_torch", CMAKE_PREFIX_PATH=both, RHEA_CUDA="OFF").stdout.strip() == thirteen
    done = call(tmp_path, "12.4", "build all", LIBTORCH=thirteen)
    assert done.returncode == 2
    assert "not built for nvcc's CUDA 12.4" in done.stderr


def test_a_toolkit_that_is_too_old_stops_the_set_up(tmp_path):
    done = call(tmp_path, "11.8", "build all")
    assert done.returncode == 2
    assert "no nvcc of CUDA 12 or newer (found: 11.8)" in done.stderr


@pytest.mark.parametrize(("cuda", "gpus", "fits"), [("OFF", "", False), ("ON", "80;900", False), ("ON", "80;90", True)])
def test_a_build_from_a_login_node_serves_only_if_it_is_for_this_nodes_gpus(tmp_path, cuda, gpus, fits):
    (tmp_path / "build").mkdir()
    (tmp_path / "build/CMakeCache.txt").write_text(
        f"RHEA_ARCHITECTURES:INTERNAL={gpus}\nRHEA_WITH_CUDA:INTERNAL={cuda}\n"
    )
    assert (call(tmp_path, "13.0", "is_built_for_these_gpus").returncode == 0) == fits
    assert call(tmp_path, "13.0", "is_built_for_these_gpus", RHEA_CUDA="OFF").returncode == 0


@pytest.mark.parametrize(
    ("run", "status", "requeued"),
    [("true", 0, True), ('touch "$DUMP_FOLDER/finished"', 0, False), ("exit 2", 2, False)],
)
def test_the_slurm_script_queues_only_a_stopped_run_again(tmp_path, run, status, requeued):
    program(tmp_path / "run_train.sh", 'printf "%s\\n" "$@" >arguments')
    program(tmp_path / "bin/srun", f'[ "$RHEA_IS_BUILT" ] && "$@" && {run}')
    program(tmp_path / "bin/scontrol", 'echo "$@" >requeued')
    (tmp_path / "my run").mkdir()
    variables = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "DUMP_FOLDER": "my run", "SLURM_JOB_ID": "7"}
    command = [SETUP.with_name("train.slurm"), "--job.description=a b"]
    assert subprocess.run(command, cwd=tmp_path, env=variables, check=False).returncode == status
    assert (
        tmp_path / "arguments"
    ).read_text() == "--checkpoint.enable\n--job.description=a b\n--job.dump_folder=my run\n"
    assert [path.read_text() for path in tmp_path.glob("requeued")] == ["requeue 7\n"] * requeued
