#!/usr/bin/env python3
"""Tokenize text, JSONL or Parquet (the first two also gzipped) into token files for rhea.

Writes OUTPUT/train and OUTPUT/val in llm.c's format. A text file is one document, and so is each JSONL line or
Parquet row. Needs the packages in scripts/requirements.txt.
"""

import argparse
import codecs
import gzip
import io
import itertools
import json
import math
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
RECORD_NAME = ".tokenizer.json"  # Hidden, so that no folder or glob takes it for data.
PIECE_CHARACTERS = 1 << 16
BATCH_CHARACTERS = 1 << 22
SPLIT_TOKENS = 1 << 14  # The validation set is made of runs of this length, spread over the input.
FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}  # By a file's suffix.
END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
STRAY = re.compile("[\ud800-\udfff]")  # What surrogateescape makes of a byte that is not UTF-8.
WORD_START = re.compile(r".*\S(?= \S)", re.DOTALL)


class InputError(Exception):
    """A problem that the user can correct."""


@dataclass
class Piece:
    text: str
    ends_document: bool = True


@dataclass
class Reading:
    """How the inputs are read."""

    format: str | None  # None goes by each file's name.
    key: str
    may_cut_text: bool


def is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line, strict=False), dict)
    except (ValueError, RecursionError):
        return False


def text_pieces(stream: IO[str], reading: Reading) -> Iterator[Piece]:
    """Cuts before a space between words, where common tokenizers cut anyway."""
    rest = stream.readline(BATCH_CHARACTERS)
    if reading.format is None and is_json_object(rest):
        raise InputError("its first line is a JSON object. Say what it holds with --format jsonl or --format text.")
    while chunk := stream.read(PIECE_CHARACTERS if reading.may_cut_text else -1):
        rest += chunk
        found = WORD_START.match(rest) if reading.may_cut_text else None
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


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def file_pieces(path: Path, reading: Reading) -> Iterator[tuple[Piece, int]]:
    """Yields each piece with the number of the file's bytes read so far."""
    if reading.format is None and suffix_of(path) in {".csv", ".tsv"}:
        raise InputError("it is a table. Save its text as JSONL or Parquet, or take it as it is with --format text.")
    kind = reading.format or FORMATS.get(suffix_of(path), "text")
    if kind == "parquet":
        yield from parquet_pieces(path, reading.key)
        return
    with path.open("rb") as raw:
        data = cast(io.BufferedReader, gzip.GzipFile(fileobj=raw)) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        start = data.peek(1024)
        if re.match(rb"\x28\xb5\x2f\xfd|\xfd7zX|PK\x03\x04|BZh[1-9]1AY", start):
            raise InputError("it is compressed, but not by gzip. Unpack it first.")
        wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if not wide and b"\0" in start[:1024]:
            raise InputError("it is not text. If it is an archive, unpack it first.")
        # Line ends stay as they are stored.
        stream = io.TextIOWrapper(data, "utf-16" if wide else "utf-8-sig", errors="surrogateescape", newline="")
        for piece in jsonl_pieces(stream, reading.key) if kind == "jsonl" else text_pieces(stream, reading):
            yield piece, raw.tell()


def read_pieces(paths: list[Path], reading: Reading) -> Iterator[Piece]:
    with tqdm(total=sum(path.stat().st_size for path in paths), unit="B", unit_scale=True, desc="tokenizing") as bar:
        for path in paths:
            before, strays = bar.n, 0
            try:
                for piece, position in file_pieces(path, reading):
                    piece.text, count = STRAY.subn("\ufffd", piece.text)
                    strays += count
                    bar.update(before + position - bar.n)
                    yield piece
            except (InputError, OSError, EOFError, UnicodeError, zlib.error) as error:
                raise InputError(f"{path}: {error}") from error
            if strays:
                bar.write(f"{path}: {strays} bytes are not UTF-8, and became U+FFFD", file=sys.stderr)


def noting_special_tokens(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[Piece]:
    """Passes the pieces on, and says so if one spells out a special token."""
    names = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
    pattern = re.compile("|".join(map(re.escape, names))) if names else None
    for piece in pieces:
        if pattern and (found := pattern.search(piece.text)):
            advice = "It stays text; with --special-tokens parse, it becomes the token."
            tqdm.write(f"The input contains {found[0]!r}. {advice}", file=sys.stderr)
            pattern = None
        yield piece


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


def any_word(tokenizer: Tokenizer) -> str:
    """One that the tokenizer knows, to try it on."""
    return str(min((word for word in tokenizer.get_vocab() if word.isascii() and word.isalnum()), default="a"))


def document_frame(tokenizer: Tokenizer, end: int) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer itself puts before and after a text, such as BOS. The last is always the end token."""
    encoding = tokenizer.encode(any_word(tokenizer))
    added = [sequence is None for sequence in encoding.sequence_ids]
    before = encoding.ids[: len(list(itertools.takewhile(bool, added)))]
    after = encoding.ids[len(before) + added.count(False) :]
    return before, after if after[-1:] == [end] else [*after, end]


def can_cut_text(tokenizer: Tokenizer) -> bool:
    """Whether two pieces give the ids of the whole. They do not if the tokenizer puts a space before each text."""
    word = any_word(tokenizer)
    first, second, whole = tokenizer.encode_batch([word, f" {word}", f"{word} {word}"], add_special_tokens=False)
    return bool(first.ids + second.ids == whole.ids)


def token_runs(pieces: Iterable[Piece], tokenizer: Tokenizer, end: int) -> Iterator[NDArray[np.uint32]]:
    """Yields runs of SPLIT_TOKENS tokens, and then the rest. A document without text gives none."""
    before, after = document_frame(tokenizer, end)
    ids: list[int] = []
    is_open = False
    for batch in batched(pieces):
        encodings = tokenizer.encode_batch([piece.text for piece in batch], add_special_tokens=False)
        for piece, encoding in zip(batch, encodings, strict=True):
            if len(encoding) > 0 and not is_open:
                ids += before
                is_open = True
            ids += encoding.ids
            if piece.ends_document and is_open:
                ids += after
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
    return tokenizer


def declared_end_token(name: str) -> str | None:
    """The eos_token in the files that come with the tokenizer."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    folder = Path(name).parent if Path(name).is_file() else Path(name)
    for file in ("tokenizer_config.json", "special_tokens_map.json"):
        try:
            path = folder / file if folder.is_dir() else Path(hf_hub_download(name, file))
            token = json.loads(path.read_bytes()).get("eos_token")
        except (FileNotFoundError, EntryNotFoundError):
            continue
        except ValueError as error:
            raise InputError(f"the tokenizer's {file} is not JSON: {error}") from error
        if token:
            return str(token["content"] if isinstance(token, dict) else token)
    return None


def end_token_id(tokenizer: Tokenizer, name: str | None) -> int:
    """Without a name, one of the usual ones. A special token comes before an ordinary one that is spelled alike."""
    special = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
    for candidate in [name] if name else sorted(END_TOKENS, key=lambda usual: usual not in special):
        if (token := tokenizer.token_to_id(candidate)) is not None:
            return int(token)
    raise InputError(f"the tokenizer has no token {name or ' or '.join(END_TOKENS)}. Name one with --end-token.")


def tokenizer_record(name: str, tokenizer: Tokenizer, end: int) -> str:
    """What training holds against the model's tokenizer. A few tokens tell two apart: those whose ids are squares."""
    before, _ = document_frame(tokenizer, end)
    vocab_size = max(tokenizer.get_vocab().values()) + 1
    squares = {root * root for root in range(math.isqrt(vocab_size) + 1)}
    ids = sorted(squares - set(tokenizer.get_added_tokens_decoder()) | {*before, end})
    record = {
        "tokenizer": name,
        "vocab_size": vocab_size,
        "bos_token_id": before[0] if before else None,
        "eos_token_id": end,
        "tokens": {token: number for number in ids if (token := tokenizer.id_to_token(number)) is not None},
    }
    return json.dumps(record, indent=2) + "\n"


def list_files(inputs: list[Path]) -> list[Path]:
    files: list[Path] = []
    for path in inputs:
        found = sorted(path.rglob("*")) if path.is_dir() else [path]
        found = [
            file for file in found if file.is_file() and "/." not in f"/{file.relative_to(path)}".removesuffix("/.")
        ]
        if not found:
            raise InputError(f"{path}: there is no such file, or the folder is empty")
        # A data set's folder holds its records, and a description that is no part of them.
        if any(suffix_of(file) in FORMATS for file in found) and path.is_dir():
            for card in [file for file in found if file.name in {"README.md", "dataset_info.json"}]:
                print(
                    f"{card} describes the data, and is left out. Name it as an input to include it.", file=sys.stderr
                )
                found.remove(card)
        files += found
    return files


def prepare(args: argparse.Namespace) -> None:
    files = list_files(args.inputs)
    for name in ("train", "val"):
        if (args.output / name).exists():
            raise InputError(f"{args.output / name} exists. Remove it, or choose another --output.")
    tokenizer = load_tokenizer(args.tokenizer)
    tokenizer.encode_special_tokens = args.special_tokens == "text"
    end = end_token_id(tokenizer, args.end_token or declared_end_token(args.tokenizer))
    pieces = read_pieces(files, Reading(args.format, args.text_key, can_cut_text(tokenizer)))
    if args.special_tokens == "text":
        pieces = noting_special_tokens(pieces, tokenizer)
    vocab_size = max(tokenizer.get_vocab().values()) + 1

    args.output.mkdir(parents=True, exist_ok=True)
    # The folders appear only once they are complete.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=args.output) as partial:
        width = 2 if vocab_size <= 1 << 16 else 4
        train, val = (ShardWriter(Path(partial, name), width, args.shard_tokens) for name in ("train", "val"))
        for run in token_runs(pieces, tokenizer, end):
            due = int(args.val_fraction * (train.count + val.count + run.size)) - val.count
            if due >= SPLIT_TOKENS or run.size < SPLIT_TOKENS:  # The last run settles what is still owed.
                run, held_out = np.split(run, [max(run.size - due, 0)])
                val.write(held_out)
            train.write(run)
        if train.count == 0:
            raise InputError("the inputs hold no text")
        (args.output / RECORD_NAME).write_text(tokenizer_record(args.tokenizer, tokenizer, end))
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
    parser.add_argument("--end-token", help="closes each document (default: the tokenizer's eos_token)")
    parser.add_argument(
        "--format", choices=["text", "jsonl", "parquet"], help="of all inputs (default: by their names)"
    )
    parser.add_argument(
        "--special-tokens",
        choices=["text", "parse"],
        default="text",
        help="whether a special token's text in the input is spelled out (the default) or becomes the token",
    )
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
