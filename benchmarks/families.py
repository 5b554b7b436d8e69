#!/usr/bin/env python3
"""Times slices of three families and the nanochat plugin, beside their compiled PyTorch forms and torchtitan 0.2.2.

The method is that of train_step.py. Arguments that this script does not know go to rhea as overrides.
"""

import argparse
import importlib.util
from pathlib import Path

from train_step import ROOT, time_peer, time_rhea, time_torchtitan

WORKLOADS = ["gemma3-slice", "gpt-oss-slice", "deepseek-slice", "nanochat"]
IN_TORCHTITAN = {"gpt-oss-slice", "deepseek-slice"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument(
        "--rhea", type=Path, default=ROOT / "build" / "rhea", help="the program, with nanochat.so beside it"
    )
    args, overrides = parser.parse_known_args()
    has_torchtitan = importlib.util.find_spec("torchtitan") is not None

    print("| Workload | rhea, ms | GiB | Compiled PyTorch, ms | GiB | torchtitan, ms | GiB | Speed-up |")
    print("|---" * 8 + "|")
    for workload in args.workloads:
        ours = time_rhea(args.rhea, workload, [f"--job.plugins={args.rhea.with_name('nanochat.so')}", *overrides])
        peers = [time_peer("pytorch_peer.py", workload, [])]
        if has_torchtitan and workload in IN_TORCHTITAN:
            peers.append(time_torchtitan(workload, "compiled", float8=False))
        cells = [f"{timing.step_ms:.1f} | {timing.peak_gib:.1f}" for timing in (ours, *peers)]
        cells += ["|"] * (2 - len(peers))
        print(f"| `{workload}` | {' | '.join(cells)} | {min(peers).step_ms / ours.step_ms:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
