"""Reads the documents of text files and of data sets, for prepare_data.py and prepare_task.py."""

import codecs
import csv
import io
import itertools
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import ijson
from tqdm import tqdm
from xopen import xopen

PIECE_CHARACTERS = 1 << 16
LONGEST_PIECE = 1 << 22
FORMATS = {  # By a file's suffix. The reader of JSON takes both an array and one object on each line.
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".csv": "csv",
    ".tsv": "csv",
}
DESCRIPTIONS = {"README.md", "dataset_info.json", "dataset_dict.json", "state.json"}
STRAY = re.compile("[\ud800-\udfff]")  # What surrogateescape makes of a byte that is not UTF-8.
WORD_START = re.compile(r".*\S(?= \S)", re.DOTALL)


class InputError(Exception):
    """A problem that the user can correct."""


@dataclass
class Piece:
    """A document, or part of a long one."""

    text: str
    ends_document: bool = True
    ids: list[int] | None = None  # In place of the text, if it is tokenized already.
    chat: dict[str, Any] | None = None  # In place of the text: its messages, any tools, and its place in the file.
    file: int = 0  # The number of the input.
    number: int = 0  # Of the piece in that input.


@dataclass
class Reading:
    """How the inputs are read."""

    format: str | None  # None goes by each file's name.
    key: str
    may_cut_text: bool
    vocab_size: int
    delimiter: str | None = None
    is_chat: bool = False


def is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line, strict=False), dict)
    except (ValueError, RecursionError):
        return False


def text_pieces(stream: IO[str], reading: Reading) -> Iterator[Piece]:
    """Cuts before a space between words, where common tokenizers cut anyway."""
    rest = stream.readline(LONGEST_PIECE)
    if reading.format is None and is_json_object(rest):
        raise InputError("its first line is a JSON object. Say what it holds with --format jsonl or --format text.")
    while chunk := stream.read(PIECE_CHARACTERS if reading.may_cut_text else -1):
        rest += chunk
        found = WORD_START.match(rest) if reading.may_cut_text else None
        cut = found.end() if found else len(rest) if len(rest) > LONGEST_PIECE else 0
        yield Piece(rest[:cut], ends_document=False)
        rest = rest[cut:]
    yield Piece(rest)


def chat_piece(record: dict[str, Any], place: str, reading: Reading) -> Piece:
    messages = record[reading.key]
    if not isinstance(messages, list) or not all(isinstance(turn, dict) and "role" in turn for turn in messages):
        raise InputError(f"{place} needs a list of {{role, content}} under {reading.key!r}, but has {messages!r:.60}")
    return Piece("", chat={"messages": messages, "tools": record.get("tools") or None, "place": place})


def record_piece(place: str, record: dict[str, Any], reading: Reading) -> Piece:
    """Under the key, a record has text, nothing, a list of ids, or messages."""
    if reading.key not in record:
        hint = "--chat" if "messages" in record and not reading.is_chat else "--text-key"
        raise InputError(f"{place} has no text under {reading.key!r} (see {hint}); its keys are {list(record)}")
    if reading.is_chat:
        return chat_piece(record, place, reading)
    value = record[reading.key]
    if isinstance(value, str | None):
        return Piece(value or "")
    if not isinstance(value, list) or not all(type(item) is int for item in value):
        raise InputError(
            f"{place} has no text or ids under {reading.key!r} (see --text-key and --chat), but {value!r:.60}"
        )
    if value and not 0 <= min(value) <= max(value) < reading.vocab_size:
        raise InputError(f"{place} has an id outside the {reading.vocab_size} of the tokenizer (see --tokenizer)")
    return Piece("", ids=value)


class Rejoined:
    """A stream of text, as the UTF-8 that ijson reads, with its start put back."""

    def __init__(self, start: str, rest: IO[str]) -> None:
        self.start, self.rest = start, rest

    def read(self, size: int) -> bytes:
        if size == 0:
            return b""
        text, self.start = self.start or self.rest.read(size), ""
        return text.encode(errors="surrogateescape")


def json_values(stream: IO[str]) -> Iterator[tuple[str, object]]:
    start, first = 1, stream.readline(LONGEST_PIECE)  # An array may be one huge line.
    while first.isspace():
        start, first = start + 1, stream.readline(LONGEST_PIECE)
    if first.lstrip().startswith("["):
        for count, record in enumerate(ijson.items(Rejoined(first, stream), "item"), 1):
            yield f"item {count}", record
        return
    if not first.endswith(("\n", "\r")):
        first += stream.readline()
    for number, line in enumerate(itertools.chain([first], stream), start):
        if not line.strip():
            continue
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            raise InputError(f"line {number} is not JSON: {error}") from error
        yield f"line {number}", record


def json_records(stream: IO[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of an array, or of the lines, each with its place for messages."""
    for place, value in json_values(stream):
        if not isinstance(value, dict):
            raise InputError(f"{place} is not a JSON object. Each one must be a document.")
        yield place, value


def csv_pieces(stream: IO[str], delimiter: str, reading: Reading) -> Iterator[Piece]:
    csv.field_size_limit(sys.maxsize)
    header = next((line for line in stream if line.strip()), "")
    # Spaces after a delimiter are text, unless the header shows that the file was typed with them.
    is_spaced = f"{delimiter} " in header
    reader = csv.reader(itertools.chain([header], stream), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    rows = (row for row in reader if len(row) > 1 or "".join(row).strip())
    try:
        names = [name.strip() for name in next(rows, [])]
        if names.count(reading.key) != 1:
            raise InputError(f"it needs one column {reading.key!r} (see --text-key and --delimiter), and has {names}")
        for row in rows:
            if len(row) != len(names):
                raise InputError(f"line {reader.line_num} has {len(row)} fields, and the header {len(names)}")
            yield Piece(row[names.index(reading.key)])
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} is not CSV: {error}") from error


def column_pieces(raw: IO[bytes], kind: str, reading: Reading) -> Iterator[Piece]:
    """Of Parquet, or of an Arrow stream as `datasets` saves it."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table: Any = pq.ParquetFile(raw) if kind == "parquet" else pa.ipc.open_stream(raw)
        names = (table.schema_arrow if kind == "parquet" else table.schema).names
        if reading.key not in names:
            raise InputError(f"there is no column {reading.key!r} (see --text-key); the columns are {names}")
        rows = 0
        wanted = [reading.key, *["tools"] * (reading.is_chat and "tools" in names)]
        for batch in table.iter_batches(batch_size=1024, columns=wanted) if kind == "parquet" else table:
            records = batch.select(wanted)
            if not pa.types.is_nested(records.schema[0].type):
                records = pa.table({reading.key: records[0].cast(pa.large_binary())})
            for record in records.to_pylist():
                rows += 1
                if isinstance(record[reading.key], bytes):
                    record[reading.key] = record[reading.key].decode(errors="surrogateescape")
                yield record_piece(f"row {rows}", record, reading)
    except pa.ArrowException as error:
        raise InputError(f"cannot read text from it: {error}") from error


def suffix_of(path: Path) -> str:
    return Path(re.sub(r"\.(gz|zstd?|xz|bz2)$", "", path.name.lower())).suffix


def format_of(path: Path, reading: Reading) -> str:
    return reading.format or FORMATS.get(suffix_of(path), "text")


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Any error while it is open becomes an InputError that names the file."""
    try:
        # By its descriptor, so that xopen goes by the content, and not by a name that may be wrong.
        with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as raw:
            yield raw
    except Exception as error:  # Each library that decompresses or parses has error types of its own.
        raise InputError(f"{path}: {error}") from error


def as_text(raw: IO[bytes]) -> IO[str]:
    data = cast(io.BufferedReader, xopen(raw, "rb", threads=0))
    start = data.peek(1024)
    wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not wide and b"\0" in start[:1024]:
        raise InputError("it is not text. If it is an archive, unpack it first.")
    # Line ends stay as they are stored.
    return io.TextIOWrapper(data, "utf-16" if wide else "utf-8-sig", errors="surrogateescape", newline="")


def file_pieces(path: Path, raw: IO[bytes], reading: Reading) -> Iterator[Piece]:
    kind = format_of(path, reading)
    if kind in {"parquet", "arrow"}:
        return column_pieces(raw, kind, reading)
    if kind == "jsonl":
        return (record_piece(place, record, reading) for place, record in json_records(as_text(raw)))
    if reading.is_chat:
        raise InputError("--chat reads JSON, Parquet and Arrow (see --format)")
    if kind == "csv":
        return csv_pieces(as_text(raw), reading.delimiter or ("\t" if suffix_of(path) == ".tsv" else ","), reading)
    return text_pieces(as_text(raw), reading)


def read_pieces(paths: list[Path], reading: Reading, first_file: int = 0, first_piece: int = 0) -> Iterator[Piece]:
    sizes = [path.stat().st_size for path in paths]
    with tqdm(total=sum(sizes), initial=sum(sizes[:first_file]), unit="B", unit_scale=True, desc="tokenizing") as bar:
        for file, path in enumerate(paths[first_file:], first_file):
            before, strays = bar.n, 0
            with opened(path) as raw:
                pieces = enumerate(file_pieces(path, raw, reading))
                for number, piece in itertools.islice(pieces, first_piece if file == first_file else 0, None):
                    piece.file, piece.number = file, number
                    if not piece.text.isascii():
                        piece.text, count = STRAY.subn("\ufffd", piece.text)
                        strays += count
                    if number % 16 == 0:
                        bar.update(max(before + raw.tell() - bar.n, 0))
                    yield piece
            bar.update(before + sizes[file] - bar.n)
            if strays:
                bar.write(f"{path}: {strays} bytes are not UTF-8, and became U+FFFD", file=sys.stderr)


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
            for card in [file for file in found if file.name in DESCRIPTIONS]:
                print(
                    f"{card} describes the data, and is left out. Name it as an input to include it.", file=sys.stderr
                )
                found.remove(card)
        files += found
    return files
