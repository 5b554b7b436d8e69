#!/usr/bin/env python3
"""Kills a two-rank run at random moments, restarts it each time, and checks that it ends as an unbroken run does."""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STEPS_PER_KILL = 12
OPTIONS = """
    --model.name=moe --model.dim=64 --model.n_layers=2 --model.n_heads=2 --model.vocab_size=8192
    --training.dataset=random --training.local_batch_size=2 --training.seq_len=32 --optimizer.name=muon
    --debug.deterministic --checkpoint.enable --checkpoint.interval=3 --checkpoint.keep_latest_k=1
"""


class Run:
    def __init__(self, program: Path, folder: Path, steps: int, overrides: list[str]) -> None:
        self.folder, self.steps = folder, steps
        self.log = folder.with_suffix(".log")
        self.command = [str(ROOT / "scripts/launch.sh"), str(program), "train", *OPTIONS.split(), *overrides]
        self.command += [f"--job.dump_folder={folder}", f"--training.steps={steps}"]

    def start(self, async_mode: str) -> subprocess.Popen[bytes]:
        with self.log.open("w") as log:
            command = [*self.command, f"--checkpoint.async_mode={async_mode}"]
            environment = {**os.environ, "NGPU": "2"}
            return subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)

    def finish(self) -> tuple[list[bytes], list[tuple[int, float]]]:
        """Returns the last checkpoint's shards, and the loss of every step."""
        if self.start("disabled").wait() != 0:
            sys.exit(self.log.read_text())
        shards = sorted((self.folder / f"checkpoint/step-{self.steps}").glob("*.safetensors"))
        lines = [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]
        return [shard.read_bytes() for shard in shards], [(line["step"], line["loss"]) for line in lines]

    def is_saving(self) -> bool:
        return any(self.folder.glob("checkpoint/*.unfinished"))

    def kill_once(self, chance: random.Random) -> None:
        job = self.start(chance.choice(["disabled", "async"]))

        def wait_until(condition: Callable[[], bool]) -> None:
            while not condition():
                if job.poll() is not None:
                    sys.exit(f"the run ended by itself:\n{self.log.read_text()}")
                time.sleep(0.001)

        moment = chance.choices(["start", "step", "save"], weights=[1, 4, 5])[0]
        steps = 0 if moment == "start" else chance.randint(1, 6)
        wait_until(lambda: "Model:" in (text := self.log.read_text()) and text.count(" loss ") >= steps)
        wait_until(lambda: moment != "save" or self.is_saving())
        time.sleep(chance.uniform(0, 0.05 if moment == "start" else 0.02))
        ranks = [int(pid) for pid in Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()][:2]
        for victim in chance.choice([ranks[:1], ranks[1:], ranks]):
            with contextlib.suppress(ProcessLookupError):
                os.kill(victim, signal.SIGKILL)
        job.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to rhea train.")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--program", type=Path, default=ROOT / "build/rhea")
    args, overrides = parser.parse_known_args()

    chance = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as scratch:
        steps = STEPS_PER_KILL * (args.kills + 2)
        broken, unbroken = (Run(args.program, Path(scratch, name), steps, overrides) for name in ("broken", "unbroken"))
        mid_save = 0
        for _ in range(args.kills):
            broken.kill_once(chance)
            mid_save += broken.is_saving()
        shards, losses = broken.finish()
        if len(shards) != 2 or (shards, losses) != unbroken.finish():
            sys.exit("the killed run differs from the unbroken one")
    print(f"{args.kills} kills, {mid_save} during a save: the state after {steps} steps and every loss are identical")


if __name__ == "__main__":
    main()
