#!/usr/bin/env python3
"""Times the workloads in train_configs/bench through `rhea train`, beside torchtitan 0.2.2 if it is installed.

A step's time is the median over windows of four steps, after seven untimed ones. The Qwen shapes take seconds for
a step, so two are untimed and the next two averaged. Arguments that this script does not know go to rhea as overrides.
"""

import argparse
import importlib.util
import json
import math
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Steps enough for seconds of load, since a GPU runs faster until its power limit takes hold.
STEPS = {"debug": 407, "160m": 67, "1b": 27, "8b-slice": 27, "moe": 67}
UNTIMED_STEPS, WINDOW, FEWEST_STEPS = 7, 4, 27
# Tokens per second in bf16 and FP8, as IST-DASLab/llmq publishes them for one H100.
LLMQ = {
    "qwen-0.5b": (149_000, 164_000),
    "qwen-1.5b": (59_000, 73_000),
    "qwen-7b": (14_000, 19_000),
    "qwen-14b": (6_300, 9_300),
}
LLMQ_TOKENS_PER_STEP = 512 * 1024


@dataclass(order=True)
class Timing:
    step_ms: float
    peak_gib: float
    note: str


def config_of(workload: str) -> Path:
    if workload == "nanochat":
        return ROOT / "examples" / "nanochat" / "d20.yaml"
    return ROOT / "train_configs" / "bench" / f"{workload}.yaml"


def time_rhea(program: Path, workload: str, overrides: list[str]) -> Timing:
    total, untimed, window = (
        (4, 2, 2) if workload in LLMQ else (STEPS.get(workload, FEWEST_STEPS), UNTIMED_STEPS, WINDOW)
    )
    with tempfile.TemporaryDirectory() as folder:
        command = [str(program), "train", f"--job.config_file={config_of(workload)}", f"--job.dump_folder={folder}"]
        command += [f"--training.steps={total}", "--checkpoint.enable=false", *overrides]
        started, first_step = time.perf_counter(), 0.0
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout or []:
                if re.search(r"step +1/", line):
                    first_step = time.perf_counter() - started
        if process.returncode != 0:
            sys.exit(f"rhea failed on {workload}")
        steps = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    if steps[-1]["skipped"] or len(steps) < untimed + window:
        sys.exit(f"{workload} skipped updates or logged too few steps, so its time means nothing")
    times = [step["step_ms"] for step in steps[untimed:]]
    step_ms = statistics.median(statistics.mean(times[i : i + window]) for i in range(0, len(times), window))
    return Timing(step_ms, steps[-1]["peak_gib"], f"{first_step:.1f}")


def time_peer(
    script: str, workload: str, flags: list[str], note: str = "", variables: dict[str, str] | None = None
) -> Timing:
    config = dict(re.findall(r"(\w+): (\d+)$", config_of(workload).read_text(), re.MULTILINE))
    command = [sys.executable, str(ROOT / "benchmarks" / script), workload]
    command += [config["local_batch_size"], config["seq_len"], *flags]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    result = subprocess.run(
        command, env=os.environ | alone | (variables or {}), capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        sys.exit(f"{script} failed on {workload}:\n{result.stderr[-3000:]}")
    return Timing(**json.loads(re.findall(r'^\{"step_ms.*', result.stdout, re.MULTILINE)[-1]), note=note)


def time_torchtitan(workload: str, mode: str, float8: bool) -> Timing:
    flags = (["--compile"] if mode == "compiled" else []) + (["--float8"] if float8 else [])
    return time_peer("torchtitan_peer.py", workload, flags, mode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--workloads", nargs="+", choices=[*STEPS, *LLMQ], default=list(STEPS))
    parser.add_argument(
        "--peer",
        nargs="*",
        choices=["eager", "compiled"],
        default=["eager", "compiled"],
        help="torchtitan's modes to time; the fastest is shown",
    )
    parser.add_argument("--float8", action="store_true", help="for rhea and its peer; torchtitan needs torchao for it")
    parser.add_argument("--rhea", type=Path, default=ROOT / "build" / "rhea", help="the program")
    args, overrides = parser.parse_known_args()
    if not args.rhea.exists():
        sys.exit(f"{args.rhea} is not built yet: run ./run_train.sh first")
    if args.peer and importlib.util.find_spec("torchtitan") is None:
        print("torchtitan is not installed, so rhea runs alone", file=sys.stderr)
        args.peer = []

    print("| Workload | rhea, ms | GiB | To end of step 1, s | Peer, ms | GiB | Speed-up |")
    print("|---" * 7 + "|")
    for workload in args.workloads:
        ours = time_rhea(args.rhea, workload, [f"--training.float8={args.float8}", *overrides])
        row = f"| `{workload}` | {ours.step_ms:.1f} | {ours.peak_gib:.1f} | {ours.note} |"
        if workload in LLMQ:
            peers = [Timing(1000 * LLMQ_TOKENS_PER_STEP / LLMQ[workload][args.float8], math.nan, "llmq, published")]
        else:
            peers = [time_torchtitan(workload, mode, args.float8) for mode in args.peer]
        if peer := min(peers, default=None):
            memory = "" if math.isnan(peer.peak_gib) else f"{peer.peak_gib:.1f}"
            row += f" {peer.step_ms:.1f} ({peer.note}) | {memory} | {peer.step_ms / ours.step_ms:.2f}x |"
        print(row if peer else row + " | | |", flush=True)


if __name__ == "__main__":
    main()
