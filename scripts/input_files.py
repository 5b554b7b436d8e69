"""Finds the input files of prepare_data.py and prepare_task.py, and opens them."""

import codecs
import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from xopen import xopen

FORMATS = {  # By a file's suffix. The reader of JSON takes both an array and one object on each line.
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".csv": "csv",
    ".tsv": "csv",
}
DESCRIPTIONS = {"README.md", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
STRAY = re.compile("[\ud800-\udfff]")  # What surrogateescape makes of a byte that is not UTF-8.


class InputError(Exception):
    """A problem that the user can correct."""


def suffix_of(path: Path) -> str:
    return Path(re.sub(r"\.(gz|zstd?|xz|bz2)$", "", path.name.lower())).suffix


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Any error while it is open becomes an InputError that names the file."""
    try:
        with path.open("rb") as raw:
            yield raw
    except Exception as error:  # Each library that decompresses or parses has error types of its own.
        raise InputError(f"{path}: {error}") from error


@contextmanager
def as_text(raw: IO[bytes], newline: str | None = "") -> Iterator[IO[str]]:
    """The file's text from its start. By default, line ends stay as they are stored."""
    # By its descriptor, so that xopen goes by the content, and not by a name that may be wrong.
    with open(raw.fileno(), "rb", closefd=False) as unnamed:
        unnamed.seek(0)
        data = cast(io.BufferedReader, xopen(unnamed, "rb", threads=0))
        start = data.peek(1024)
        wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if not wide and b"\0" in start[:1024]:
            raise InputError("it is not text. If it is an archive, unpack it first.")
        with io.TextIOWrapper(data, "utf-16" if wide else "utf-8-sig", "surrogateescape", newline) as text:
            yield text


def say_left_out(path: Path, reason: str) -> None:
    print(f"{path} {reason}, and is left out.", file=sys.stderr)


def files_below(folder: Path, visited: set[Path], hidden: list[Path]) -> Iterator[Path]:
    """In sorted order. Links are followed, but each folder is read once, so a cycle of links ends."""
    visited.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            hidden.append(path)
        elif path.is_file():
            yield path
        elif not path.is_dir():
            say_left_out(path, "is a link that leads nowhere" if path.is_symlink() else "is not a regular file")
        elif path.resolve() in visited or path.resolve() in folder.resolve().parents:
            say_left_out(path, "leads to a folder that is being read, or was read already")
        else:
            yield from files_below(path, visited, hidden)


def list_files(inputs: list[Path]) -> list[Path]:
    files: list[Path] = []
    for path in inputs:
        hidden: list[Path] = []
        found = list(files_below(path, set(), hidden)) if path.is_dir() else [path] * path.is_file()
        if hidden:
            print(f"{len(hidden):,} hidden files or folders, such as {hidden[0]}, are left out.", file=sys.stderr)
        if not found:
            raise InputError(f"{path}: there is no such file, or the folder is empty")
        # A data set's folder holds its records, and a description that is no part of them.
        if path.is_dir() and any(suffix_of(file) in FORMATS for file in found):
            for card in [file for file in found if file.name in DESCRIPTIONS]:
                say_left_out(card, "describes the data (name it as an input to include it)")
                found.remove(card)
        files += found
    return files
