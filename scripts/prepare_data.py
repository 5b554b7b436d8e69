#!/usr/bin/env python3
"""Tokenize text, JSONL or Parquet (the first two also gzipped) into token files for rhea.

Writes OUTPUT/train and OUTPUT/val in llm.c's format. A text file is one document, and so is each JSONL line or
Parquet row. Needs the packages in scripts/requirements.txt.
"""

import argparse
import codecs
import gzip
import io
import json
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

try:
    import numpy as np
    from numpy.typing import NDArray
    from tokenizers import Tokenizer
    from tqdm import tqdm
except ImportError as missing:
    sys.exit(f"{missing}. Run: python3 -m pip install -r {Path(__file__).with_name('requirements.txt')}")

HEADER_INTS = 256
HEADERS = {2: (20240520, 1), 4: (20240801, 7)}  # Token width: magic number and version.
PIECE_CHARACTERS = 1 << 16
BATCH_CHARACTERS = 1 << 22
SPLIT_TOKENS = 1 << 14  # The validation set is made of runs of this length, spread over the input.
END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
STRAY = re.compile("[\ud800-\udfff]")  # What surrogateescape makes of a byte that is not UTF-8.
WORD_START = re.compile(r".*\S(?= \S)", re.DOTALL)


class InputError(Exception):
    """A problem that the user can correct."""


@dataclass
class Piece:
    text: str
    ends_document: bool = True


def text_pieces(stream: IO[str]) -> Iterator[Piece]:
    """Cuts before a space between words, where common tokenizers cut anyway."""
    rest = ""
    while chunk := stream.read(PIECE_CHARACTERS):
        rest += chunk
        found = WORD_START.match(rest)
        cut = found.end() if found else len(rest) if len(rest) > BATCH_CHARACTERS else 0
        yield Piece(rest[:cut], ends_document=False)
        rest = rest[cut:]
    yield Piece(rest)


def jsonl_pieces(stream: IO[str], key: str) -> Iterator[Piece]:
    for number, line in enumerate(stream, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            raise InputError(f"line {number} is not JSON: {error}") from error
        if not isinstance(record, dict):
            raise InputError(f"line {number} is not a JSON object. Each line must be one document.")
        if key not in record or not isinstance(record[key], str | None):
            raise InputError(f"line {number} has no text under {key!r} (see --text-key); its keys are {list(record)}")
        yield Piece(record[key] or "")


def parquet_pieces(path: Path, key: str) -> Iterator[tuple[Piece, int]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = pq.ParquetFile(path)
        if key not in table.schema_arrow.names:
            raise InputError(f"there is no column {key!r} (see --text-key); the columns are {table.schema_arrow.names}")
        size, rows = path.stat().st_size, 0
        for batch in table.iter_batches(batch_size=1024, columns=[key]):
            for value in batch.column(0).cast(pa.large_binary()).to_pylist():
                rows += 1
                yield Piece((value or b"").decode(errors="surrogateescape")), size * rows // table.metadata.num_rows
    except pa.ArrowException as error:
        raise InputError(f"cannot read text from it: {error}") from error


def file_pieces(path: Path, key: str) -> Iterator[tuple[Piece, int]]:
    """Yields each piece with the number of the file's bytes read so far."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix == ".parquet":
        yield from parquet_pieces(path, key)
        return
    with path.open("rb") as raw:
        data = cast(io.BufferedReader, gzip.GzipFile(fileobj=raw)) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        start = data.peek(1024)
        if re.match(rb"\x28\xb5\x2f\xfd|\xfd7zX|PK\x03\x04|BZh[1-9]1AY", start):
            raise InputError("it is compressed, but not by gzip. Unpack it first.")
        wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if not wide and b"\0" in start[:1024]:
            raise InputError("it is not text. If it is an archive, unpack it first.")
        stream = io.TextIOWrapper(data, encoding="utf-16" if wide else "utf-8-sig", errors="surrogateescape")
        for piece in jsonl_pieces(stream, key) if suffix in {".jsonl", ".ndjson", ".json"} else text_pieces(stream):
            yield piece, raw.tell()


def read_pieces(paths: list[Path], key: str) -> Iterator[Piece]:
    with tqdm(total=sum(path.stat().st_size for path in paths), unit="B", unit_scale=True, desc="tokenizing") as bar:
        for path in paths:
            before, strays = bar.n, 0
            try:
                for piece, position in file_pieces(path, key):
                    piece.text, count = STRAY.subn("\ufffd", piece.text)
                    strays += count
                    bar.update(before + position - bar.n)
                    yield piece
            except (InputError, OSError, EOFError, UnicodeError, zlib.error) as error:
                raise InputError(f"{path}: {error}") from error
            if strays:
                bar.write(f"{path}: {strays} bytes are not UTF-8, and became U+FFFD", file=sys.stderr)


def batched(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text) + 1
        if characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


def token_runs(pieces: Iterable[Piece], tokenizer: Tokenizer, end: int) -> Iterator[NDArray[np.uint32]]:
    """Yields runs of SPLIT_TOKENS tokens, and then the rest. The end token closes each document that has text."""
    ids: list[int] = []
    is_open = False
    for batch in batched(pieces):
        encodings = tokenizer.encode_batch([piece.text for piece in batch], add_special_tokens=False)
        for piece, encoding in zip(batch, encodings, strict=True):
            ids += encoding.ids
            is_open = is_open or len(encoding) > 0
            if piece.ends_document and is_open:
                ids.append(end)
                is_open = False
        whole = len(ids) // SPLIT_TOKENS * SPLIT_TOKENS
        yield from np.array(ids[:whole], dtype=np.uint32).reshape(-1, SPLIT_TOKENS)
        del ids[:whole]
    yield np.array(ids, dtype=np.uint32)


class ShardWriter:
    def __init__(self, folder: Path, width: int, shard_tokens: int) -> None:
        self.folder, self.width, self.shard_tokens = folder, width, shard_tokens
        self.count = 0

    def write(self, tokens: NDArray[np.uint32]) -> None:
        while tokens.size:
            shard, filled = divmod(self.count, self.shard_tokens)
            part, tokens = np.split(tokens, [self.shard_tokens - filled])
            header = np.zeros(HEADER_INTS, dtype="<i4")
            header[:3] = (*HEADERS[self.width], filled + part.size)
            self.folder.mkdir(exist_ok=True)
            with (self.folder / f"{shard:06}.bin").open("r+b" if filled else "wb") as file:
                file.write(header.tobytes())
                file.seek(0, io.SEEK_END)
                file.write(part.astype(f"<u{self.width}").tobytes())
            self.count += part.size


def load_tokenizer(name: str) -> Tokenizer:
    path = Path(name) / "tokenizer.json" if Path(name).is_dir() else Path(name)
    try:
        tokenizer = Tokenizer.from_file(str(path)) if path.is_file() else Tokenizer.from_pretrained(name)
    except Exception as error:  # The library raises no narrower type.
        raise InputError(f"cannot load the tokenizer {name!r}, as a file, a folder or from the hub: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # A document that mentions the end token stays text.
    return tokenizer


def end_token_id(tokenizer: Tokenizer, name: str | None) -> int:
    for candidate in [name] if name else END_TOKENS:
        if (token := tokenizer.token_to_id(candidate)) is not None:
            return int(token)
    raise InputError(f"the tokenizer has no token {name or ' or '.join(END_TOKENS)}. Name one with --end-token.")


def list_files(inputs: list[Path]) -> list[Path]:
    files: list[Path] = []
    for path in inputs:
        found = sorted(path.rglob("*")) if path.is_dir() else [path]
        found = [
            file for file in found if file.is_file() and "/." not in f"/{file.relative_to(path)}".removesuffix("/.")
        ]
        if not found:
            raise InputError(f"{path}: there is no such file, or the folder is empty")
        files += found
    return files


def prepare(args: argparse.Namespace) -> None:
    files = list_files(args.inputs)
    for name in ("train", "val"):
        if (args.output / name).exists():
            raise InputError(f"{args.output / name} exists. Remove it, or choose another --output.")
    tokenizer = load_tokenizer(args.tokenizer)
    end = end_token_id(tokenizer, args.end_token)
    vocab_size = max(tokenizer.get_vocab().values()) + 1

    args.output.mkdir(parents=True, exist_ok=True)
    # The folders appear only once they are complete.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=args.output) as partial:
        width = 2 if vocab_size <= 1 << 16 else 4
        train, val = (ShardWriter(Path(partial, name), width, args.shard_tokens) for name in ("train", "val"))
        for run in token_runs(read_pieces(files, args.text_key), tokenizer, end):
            due = int(args.val_fraction * (train.count + val.count + run.size)) - val.count
            if due >= SPLIT_TOKENS or run.size < SPLIT_TOKENS:  # The last run settles what is still owed.
                run, held_out = np.split(run, [max(run.size - due, 0)])
                val.write(held_out)
            train.write(run)
        if train.count == 0:
            raise InputError("the inputs hold no text")
        for folder in Path(partial).iterdir():
            shutil.move(folder, args.output / folder.name)
    print(f"{train.count:,} training and {val.count:,} validation tokens are in {args.output}")
    print(f"Use --training.dataset_path={args.output / 'train'} and a model.vocab_size of at least {vocab_size}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="+", type=Path, help="files or folders")
    parser.add_argument("--output", type=Path, required=True, help="the folder to write")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a hub name, a folder or a tokenizer.json")
    parser.add_argument("--text-key", default="text", help="the JSONL key or Parquet column (default: text)")
    parser.add_argument("--end-token", help="closes each document (default: the tokenizer's usual one)")
    parser.add_argument("--val-fraction", type=float, default=0.01, help="share held out (default: 0.01)")
    parser.add_argument("--shard-tokens", type=int, default=100_000_000, help="tokens in a file (default: 100 M)")
    args = parser.parse_args()
    if not 0 <= args.val_fraction < 1:
        parser.error("--val-fraction must be at least 0 and below 1")
    if not 0 < args.shard_tokens < 1 << 31:
        parser.error("--shard-tokens must be from 1 to 2^31 - 1")
    try:
        prepare(args)
    except (InputError, OSError) as error:
        parser.exit(2 if isinstance(error, InputError) else 1, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
