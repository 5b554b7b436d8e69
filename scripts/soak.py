#!/usr/bin/env python3
"""Kills a run again and again, restarts it on changing meshes, and checks that it ends as an unbroken run does.

The data is a mixture of files. Each step's loss depends on its samples, so equal losses show that none was repeated,
passed over or moved.
"""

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
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STEPS_PER_KILL = 12
LOSS_TOLERANCE = 1e-4  # Relative. Another mesh rounds otherwise.
OPTIONS = """
    --model.name=moe --model.dim=32 --model.n_layers=2 --model.n_heads=2 --model.vocab_size=8192
    --model.moe_inter_dim=16 --optimizer.name=muon
    --training.local_batch_size=2 --training.global_batch_size=4 --training.seq_len=32
    --debug.deterministic --checkpoint.enable --checkpoint.interval=3 --checkpoint.keep_latest_k=1
"""
# Training is chaotic: at a usual rate, or when a near tie sends a token to another expert, rounding alone would part
# two runs within some hundred steps.
CALM = "--optimizer.lr=1e-5 --model.num_experts=2 --model.top_k=2"


@dataclass(frozen=True)
class Mesh:
    ranks: int
    options: str = ""


SHARDED = Mesh(2)
MESHES = [
    Mesh(1),
    SHARDED,
    Mesh(2, "--parallelism.data_parallel_replicate_degree=2"),
    Mesh(2, "--parallelism.tensor_parallel_degree=2"),
    Mesh(2, "--parallelism.context_parallel_degree=2"),
    Mesh(2, "--parallelism.expert_parallel_degree=2"),
    Mesh(2, "--parallelism.pipeline_parallel_degree=2"),
    Mesh(4, "--parallelism.tensor_parallel_degree=2"),
]


def write_mixture(folder: Path) -> str:
    """Files of random letters, some so short that they repeat many times. Returns the option that names them."""
    chance = random.Random(0)
    entries = []
    for number, weight in enumerate([1, 1, 2, 3, 5, 8, 40]):
        letters = chance.sample(range(32, 127), 12)
        (path := folder / f"{number}.txt").write_bytes(bytes(chance.choices(letters, k=1000 * 3**number)))
        entries.append({"path": str(path), "weight": weight})
    return f"--training.dataset_path={json.dumps(entries)}"


class Run:
    def __init__(self, program: Path, folder: Path, steps: int, overrides: list[str]) -> None:
        self.folder, self.steps = folder, steps
        self.log = folder.with_suffix(".log")
        self.command = [str(ROOT / "scripts/launch.sh"), str(program), "train", *OPTIONS.split(), *overrides]
        self.command += [f"--job.dump_folder={folder}", f"--training.steps={steps}"]

    def start(self, mesh: Mesh, *options: str) -> subprocess.Popen[bytes]:
        with self.log.open("w") as log:
            command = [*self.command, *mesh.options.split(), *options]
            environment = {**os.environ, "NGPU": str(mesh.ranks), "OMP_NUM_THREADS": "1"}
            return subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)

    def finish(self, mesh: Mesh) -> list[float]:
        """Returns the loss of every step."""
        if self.start(mesh, f"--checkpoint.interval={self.steps}").wait() != 0:
            sys.exit(self.log.read_text())
        lines = [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]
        if [line["step"] for line in lines] != list(range(1, self.steps + 1)):
            sys.exit("metrics.jsonl does not have each step once")
        return [line["loss"] for line in lines]

    def last_saved(self, pattern: str) -> list[bytes]:
        return [file.read_bytes() for file in sorted((self.folder / f"checkpoint/step-{self.steps}").glob(pattern))]

    def bookmarks(self) -> list[int]:
        return [bookmark["next"] for bookmark in json.loads(self.last_saved("manifest.json")[0])["bookmarks"]]

    def is_saving(self) -> bool:
        return any(self.folder.glob("checkpoint/*.unfinished"))

    def kill_once(self, mesh: Mesh, chance: random.Random) -> None:
        job = self.start(mesh, f"--checkpoint.async_mode={chance.choice(['disabled', 'async'])}")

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
        children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
        ranks = [int(pid) for pid in children[: mesh.ranks]] if mesh.ranks > 1 else [job.pid]
        kill(chance.choice([[chance.choice(ranks)], ranks]))
        # Survivors get a moment to do harm, and not the launcher's 30 seconds.
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(timeout=0.3)
        if job.poll() is None:
            kill(ranks)
        job.wait()


def kill(processes: list[int]) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to rhea train.")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--one-mesh", action="store_true", help="stay on two ranks, and demand the very same bits")
    parser.add_argument("--program", type=Path, default=ROOT / "build/rhea")
    args, overrides = parser.parse_known_args()

    chance = random.Random(args.seed)
    meshes = [SHARDED] if args.one_mesh else MESHES
    with tempfile.TemporaryDirectory() as scratch:
        steps = STEPS_PER_KILL * (args.kills + 2)
        options = [write_mixture(Path(scratch)), *([] if args.one_mesh else CALM.split()), *overrides]
        broken, unbroken = (Run(args.program, Path(scratch, name), steps, options) for name in ("broken", "unbroken"))
        mid_save = 0
        for _ in range(args.kills):
            broken.kill_once(chance.choice(meshes), chance)
            mid_save += broken.is_saving()
        losses, expected = broken.finish(meshes[0]), unbroken.finish(meshes[0])
        error = max(abs(loss / right - 1) for loss, right in zip(losses, expected, strict=True))
        if error > (0 if args.one_mesh else LOSS_TOLERANCE) or broken.bookmarks() != unbroken.bookmarks():
            sys.exit(f"the killed run differs from the unbroken one; a loss does so by {error:.1e}")
        if args.one_mesh and broken.last_saved("*.safetensors") != unbroken.last_saved("*.safetensors"):
            sys.exit("the killed run's state differs from the unbroken one's")
    print(f"{args.kills} kills, {mid_save} during a save: the losses of {steps} steps differ by at most {error:.1e}")


if __name__ == "__main__":
    main()
