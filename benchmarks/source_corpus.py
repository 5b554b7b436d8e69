#!/usr/bin/env python3
"""Makes the source corpus: the distinct Python and C++ files of this Python environment, as token files.

Many files are near copies of each other, so whole packages are held out. The tokenizer is a small BPE that is trained
here, so that a small model spends its time in its blocks. The result is in OUTPUT/train/train and OUTPUT/val/train.
"""

import argparse
import json
import random
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer

PREPARE = Path(__file__).resolve().parent.parent / "scripts" / "prepare_data.py"
SUFFIXES = {".py", ".h", ".hpp", ".cuh"}
HELD_OUT = {"networkx", "jinja2"}  # Torch needs both, so every environment has them.
VOCAB_SIZE, END, LONGEST_FILE = 8192, "<|endoftext|>", 200_000


def read_packages(root: Path, most_bytes: int) -> tuple[list[str], list[str]]:
    """Texts for training, in a random order, and for validation."""
    paths = sorted(path for path in root.rglob("*") if path.suffix in SUFFIXES and path.is_file())
    random.Random(0).shuffle(paths)
    train: dict[str, None] = {}
    val: dict[str, None] = {}
    for path in paths:
        is_held_out, size = path.relative_to(root).parts[0] in HELD_OUT, path.stat().st_size
        if 0 < size <= LONGEST_FILE and (is_held_out or most_bytes > 0):
            (val if is_held_out else train)[path.read_text(errors="replace").replace("\0", "")] = None
            most_bytes -= size
    return list(train), [text for text in val if text not in train]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--megabytes", type=int, default=250, help="of text to read, at most")
    args = parser.parse_args()
    train, val = read_packages(Path(sysconfig.get_path("purelib")), args.megabytes * 10**6)
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(train[:1000], VOCAB_SIZE, show_progress=False, special_tokens=[END])
        tokenizer.save(f"{folder}/tokenizer.json")
        for name, texts in {"train": train, "val": val}.items():
            records = Path(folder, f"{name}.jsonl")
            records.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
            flags = [f"--tokenizer={folder}/tokenizer.json", f"--end-token={END}", "--val-fraction=0"]
            subprocess.run([sys.executable, PREPARE, records, f"--output={args.output / name}", *flags], check=True)


if __name__ == "__main__":
    main()
