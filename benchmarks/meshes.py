#!/usr/bin/env python3
"""Times one rank of real jobs through `rhea rehearse`, beside compiled torchtitan 0.2.2 over the same modelled links.

Arguments that this script does not know go to rhea.
"""

import argparse
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

from train_step import ROOT, config_of, time_peer

# The job's ranks, and for each communicator whose ranks are not neighbours, its size and their distance.
JOBS = {"1b-x8": (8, ""), "8b-x8": (8, ""), "70b-x256": (256, "32:8"), "30b-x64": (64, "")}
# torchtitan sizes its token exchange by counts from the other ranks, which modelled links cannot supply.
WITHOUT_PEER = {"30b-x64"}


def rehearse(program: Path, job: str, overrides: list[str]) -> tuple[float, float]:
    command = [str(program), "rehearse", f"--job.config_file={config_of(job)}", f"--world_size={JOBS[job][0]}"]
    report = subprocess.run([*command, "--breakdown=none", *overrides], stdout=subprocess.PIPE, text=True, check=False)
    figures = re.search(r"Step: +([\d.]+) ms.*Memory: +([\d.]+) GiB", report.stdout, re.DOTALL)
    if figures is None or "not finite" in report.stdout:
        sys.exit(f"rhea failed on {job}:\n{report.stdout}")
    return float(figures[1]), float(figures[2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rhea", type=Path, default=ROOT / "build" / "rhea", help="the program")
    parser.add_argument("--float8", action="store_true", help="for rhea and its peer; torchtitan needs torchao for it")
    parser.add_argument("--sequences", type=int, default=-1, help="in a step, on all ranks; by default one pass")
    args, overrides = parser.parse_known_args()
    overrides = [f"--training.float8={args.float8}", f"--training.global_batch_size={args.sequences}", *overrides]
    flags = ["--compile", f"--sequences={args.sequences}"] + (["--float8"] if args.float8 else [])
    has_peer = importlib.util.find_spec("torchtitan") is not None
    if not has_peer:
        print("torchtitan is not installed, so rhea runs alone", file=sys.stderr)

    print("| Job, over modelled links | rhea, ms | GiB | torchtitan, ms | GiB | Speed-up |")
    print("|---" * 6 + "|")
    for job in args.jobs:
        step_ms, peak_gib = rehearse(args.rhea, job, overrides)
        row = f"| `{job}` | {step_ms:.1f} | {peak_gib:.1f} |"
        if not has_peer or job in WITHOUT_PEER:
            print(row, "| | |", flush=True)
            continue
        ranks, strides = JOBS[job]
        variables = {
            "WORLD_SIZE": str(ranks),
            "LD_PRELOAD": str(args.rhea.with_name("modelled_nccl.so")),
            "RHEA_STRIDES": strides,
            "TORCH_NCCL_RANKS_PER_ROOT": str(ranks),  # LibTorch would wait for a second root rank.
        }
        peer = time_peer("torchtitan_peer.py", job, flags, variables=variables)
        print(f"{row} {peer.step_ms:.1f} | {peer.peak_gib:.1f} | {peer.step_ms / step_ms:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
