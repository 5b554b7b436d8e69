#!/usr/bin/env python3
"""Runs the sh and python blocks of pages of the manual, in the working directory. A page's blocks share one shell."""

import argparse
import os
import re
import subprocess
from pathlib import Path

BLOCK = re.compile(r"(<!-- needs a GPU -->\n)?^```(sh|python)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def script_of(page, skipped):
    lines = ['sudo() { "$@"; }'] if os.getuid() == 0 else []
    for needs_gpu, language, code in BLOCK.findall(page.read_text()):
        if not needs_gpu and language == "python":
            lines.append(f"python3 - <<'END_OF_BLOCK'\n{code}END_OF_BLOCK")
        elif not needs_gpu:
            lines += [line for line in code.splitlines() if not line.startswith(tuple(skipped))]
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="+", type=Path)
    parser.add_argument("--skip", nargs="*", default=[], help="the starts of lines that have been run already")
    args = parser.parse_args()
    for page in args.pages:
        subprocess.run(["bash", "-e", "-c", script_of(page, args.skip)], check=True)
        print(f"the commands of {page.name} work")
