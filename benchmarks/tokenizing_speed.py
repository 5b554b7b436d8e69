#!/usr/bin/env python3
"""Times prepare_data.py on a JSONL file, beside the tokenizer library on the same documents once they are in memory."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tokenizers import Tokenizer

SCRIPT = Path(__file__).resolve().parent.parent / "scripts" / "prepare_data.py"
BATCH = 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path)
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a hub name")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        command = [sys.executable, str(SCRIPT), args.input, "--tokenizer", args.tokenizer, "--output", folder]
        subprocess.run(command, capture_output=True, check=True)
        ours = time.perf_counter() - start
    peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"prepare_data.py, from launch to exit: {ours:.1f} s, in {peak_mib:.0f} MiB")

    with args.input.open() as lines:
        texts = [json.loads(line)["text"] for line in lines]
    for method in ("encode_batch", "encode_batch_fast"):
        encode = getattr(Tokenizer.from_pretrained(args.tokenizer), method)
        start = time.perf_counter()
        tokens = sum(sum(map(len, encode(texts[first : first + BATCH]))) for first in range(0, len(texts), BATCH))
        seconds = time.perf_counter() - start
        print(f"{method}: {seconds:.1f} s for {tokens:,} tokens, so the script has {seconds / ours:.2f} of its speed")


if __name__ == "__main__":
    main()
