"""Runs clang-tidy on every C++ and CUDA source of a build, skipping those that have passed with the same content."""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "rhea-tidy"
INCLUDE = re.compile(r'^#include "(?:rhea/)?([^"]+)"', re.MULTILINE)


@cache
def own_includes(path: Path) -> frozenset[Path]:
    """The file, and the project's headers that it reaches."""
    folders = (ROOT, path.parent, ROOT / "tests")
    headers = [folder / name for name in INCLUDE.findall(path.read_text()) for folder in folders]
    return frozenset({path}).union(*(own_includes(header) for header in headers if header.is_file()))


def clang_flags(command: str, is_cuda: bool) -> list[str]:
    """Keeps the definitions and include paths; the other flags, and the precompiled header, are GCC's or nvcc's."""
    words = shlex.split(command.replace("-isystem ", "-isystem").replace("-isystem=", "-isystem"))
    flags = ["-std=c++20", *(word for word in words if word.startswith(("-D", "-I", "-isystem")))]
    if is_cuda:
        toolkit = Path(shutil.which(words[0]) or words[0]).resolve().parent.parent
        flags += ["-xcuda", "--cuda-host-only", "--cuda-gpu-arch=sm_90", f"--cuda-path={toolkit}"]
        flags += ["-Wno-unknown-cuda-version", f"-isystem{toolkit}/include/cccl"]
    return flags


def precompile(tidy: str, entries: list[dict[str, str]], build: Path) -> Path:
    """Clang's form of the build's precompiled header, which halves the time for a file."""
    header = build / "tidy.pch"
    entry = next(entry for entry in entries if "cmake_pch" in entry["command"])
    command = [tidy.replace("clang-tidy", "clang++"), "-xc++-header", "-fpch-instantiate-templates", "-o", str(header)]
    command += [str(ROOT / "cmake/precompiled.h"), *clang_flags(entry["command"], is_cuda=False)]
    subprocess.run(command, cwd=entry["directory"], check=True)
    return header


def check(tidy: str, entry: dict[str, str], header: Path) -> bool:
    source = Path(entry["file"])
    command = [tidy, "--quiet", str(source), "--", *clang_flags(entry["command"], "nvcc" in entry["command"])]
    texts = [path.read_text() for path in sorted(own_includes(source) | {ROOT / ".clang-tidy"})]
    key = "\0".join(command + texts).replace(str(ROOT), "")
    passed = CACHE / hashlib.sha256(key.encode()).hexdigest()
    if not passed.exists():
        command += ["-include-pch", str(header)] if "cmake_pch" in entry["command"] else []
        result = subprocess.run(command, cwd=entry["directory"], capture_output=True, text=True, check=False)
        if result.returncode != 0:
            print(result.stdout or result.stderr, flush=True)
            return False
        passed.touch()
    return True


def main() -> None:
    tidy, build = sys.argv[1:]
    CACHE.mkdir(parents=True, exist_ok=True)
    entries = json.loads(Path(build, "compile_commands.json").read_text())
    entries = [entry for entry in entries if not Path(entry["file"]).is_relative_to(Path(build).resolve())]
    header = precompile(tidy, entries, Path(build).resolve())
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda entry: check(tidy, entry, header), entries))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
