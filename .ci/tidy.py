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


def sources_of(entry: dict[str, str], build: Path) -> list[Path]:
    """The build compiles a folder's sources together, as a file that includes them."""
    path = Path(entry["file"])
    if path.parent.name == "Unity":
        return [Path(name) for name in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)]
    return [] if path.is_relative_to(build) else [path]


def findings(tidy: str, source: Path, entry: dict[str, str], flags: list[str]) -> str:
    command = [tidy, "--quiet", f"--config-file={ROOT / '.clang-tidy'}", str(source), "--", *flags]
    result = subprocess.run(command, cwd=entry["directory"], capture_output=True, text=True, check=False)
    return "" if result.returncode == 0 else result.stdout or result.stderr or f"{tidy} crashed on {source}"


def check(tidy: str, entry: dict[str, str], sources: list[Path], header: Path) -> bool:
    """Each run spends five seconds on LibTorch's headers, so a unit's sources are first tried as one text."""
    is_cuda = "nvcc" in entry["command"]
    flags = clang_flags(entry["command"], is_cuda)
    inputs = sorted(frozenset({ROOT / ".clang-tidy"}).union(*map(own_includes, sources)))
    key = "\0".join([tidy, *flags, *map(str, sources), *(path.read_text() for path in inputs)])
    passed = CACHE / hashlib.sha256(key.replace(str(ROOT), "").encode()).hexdigest()
    if passed.exists():
        return True
    if not is_cuda and "-DUSE_DISTRIBUTED" in flags:  # It sees LibTorch.
        flags += ["-include-pch", str(header)]
    apart = sources
    if len(sources) > 1:
        joined = Path(entry["file"]).with_suffix(".joined.cpp")  # Not included: some checks see only the main file.
        joined.write_text("".join(source.read_text() for source in sources))
        apart = sources if findings(tidy, joined, entry, [*flags, f"-I{sources[0].parent}"]) else []
    report = "".join(findings(tidy, source, entry, flags) for source in apart)
    print(report, end="", flush=True)
    if not report:
        passed.touch()
    return not report


def main() -> None:
    tidy, build = sys.argv[1], Path(sys.argv[2]).resolve()
    CACHE.mkdir(parents=True, exist_ok=True)
    entries = json.loads((build / "compile_commands.json").read_text())
    header = precompile(tidy, entries, build)
    units = [(entry, sources) for entry in entries if (sources := sources_of(entry, build))]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda unit: check(tidy, unit[0], unit[1], header), units))
    files = sum(len(sources) for _, sources in units)
    print(f"clang-tidy: {sum(results)} of {len(results)} units, with {files} files, are clean")
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
