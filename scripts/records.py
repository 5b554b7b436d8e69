"""The one reader of records, for text, conversations and tasks.

Whether it is stored as JSON, CSV, Parquet or Arrow, a record comes out as the dict that `json.loads` would give,
with its place in the file, such as "line 7", for messages.
"""

import csv
import itertools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from input_files import InputError, as_text, suffix_of

Record = dict[str, Any]
Records = Iterator[tuple[str, Record]]

MAX_DEPTH = 100
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
CHUNK_CHARACTERS = 1 << 20
DECODER = json.JSONDecoder(strict=False)  # A tab in a string need not be escaped.
SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined with cat have a byte-order mark before each part.
QUOTED_CELL = re.compile(r'"[^"]*(?:""[^"]*)*"')


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        contents = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        if not (level := [item for item in itertools.chain.from_iterable(contents) if isinstance(item, dict | list)]):
            return False
    return True


def nested(value: Any, key: str) -> Any:
    """A list or an object, which may be stored as JSON text. CSV has no other way, and many data sets do so too."""
    if not isinstance(value, str):
        return value
    try:
        value = DECODER.decode(value) if value.strip() else None
    except ValueError as error:
        raise InputError(f"{key!r} is text, but not JSON ({error}): {value!r:.60}") from error
    except RecursionError as error:
        raise InputError(f"{key!r} {TOO_DEEP}") from error
    if is_too_deep(value):
        raise InputError(f"{key!r} {TOO_DEEP}")
    return value


class JsonValues:
    """Takes values one by one from a stream, so that an array need not fit into memory."""

    def __init__(self, stream: IO[str]) -> None:
        self.stream, self.text, self.position, self.line = stream, "", 0, 1

    def read_more(self) -> bool:
        # A value that is cut off gets parsed again. Doubling the text keeps the total time linear.
        more = self.stream.read(max(CHUNK_CHARACTERS, len(self.text) - self.position))
        self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def peek(self) -> str:
        """The next character after any white space. It is empty at the end."""
        while True:
            if space := SPACE.match(self.text, self.position):
                self.move_to(space.end())
            if self.position < len(self.text) or not self.read_more():
                return self.text[self.position : self.position + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self.position += found
        return found

    def record(self, place: str) -> Record:
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.position)
                break
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.position, error.pos)
                # The parser points at the start of what it cannot finish: a string, or a word such as -Infinity.
                may_be_cut_off = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if not (may_be_cut_off and self.read_more()):
                    raise InputError(f"{place} is not JSON: {error.msg.removesuffix(' at')} at line {line}") from error
            except RecursionError as error:
                raise InputError(f"{place} {TOO_DEEP}") from error
        if not isinstance(value, dict):
            raise InputError(f"{place} is not a JSON object. Each one must be a record.")
        if end - self.position > 2 * MAX_DEPTH and is_too_deep(value):  # Each level takes two characters.
            raise InputError(f"{place} {TOO_DEEP}")
        self.move_to(end)
        return value


def json_records(raw: IO[bytes]) -> Records:
    """The objects of an array, or objects that follow each other, as on the lines of JSONL."""
    with as_text(raw, newline=None) as stream:
        values = JsonValues(stream)
        if not values.skip("["):
            while values.peek():
                place = f"line {values.line}"
                yield place, values.record(place)
            return
        for count in itertools.count(1):
            if values.skip("]"):
                break
            if count > 1 and not values.skip(","):
                raise InputError(f"it is not JSON: line {values.line} lacks a comma or ] after item {count - 1}")
            values.peek()
            yield f"item {count}", values.record(f"item {count}")
        if values.peek():
            raise InputError(f"line {values.line} has more after the end of the JSON array")


def is_plain_tsv(raw: IO[bytes]) -> bool:
    """Whether quotation marks are text. Some tools quote the cells of TSV as in CSV, and others never quote.

    In a file of the second kind every line is a whole row, and some marks stand where no quoting would put them.
    """
    widths, has_loose_mark = set(), False
    with as_text(raw) as stream:
        for line in (line for line in stream if line.strip()):
            widths.add(line.count("\t"))
            if len(widths) > 1:
                return False
            if '"' in line and not has_loose_mark:
                cells = (cell.strip() for cell in line.split("\t") if '"' in cell)
                has_loose_mark = not all(map(QUOTED_CELL.fullmatch, cells))
    return has_loose_mark and widths != {0}  # With one column, any line looks like a whole row.


def csv_records(raw: IO[bytes], delimiter: str, only: str | None) -> Records:
    csv.field_size_limit(sys.maxsize)
    quote = None if delimiter == "\t" and is_plain_tsv(raw) else '"'
    with as_text(raw) as stream:
        lines_above, header = next(((n, line) for n, line in enumerate(stream) if line.strip()), (0, ""))
        reader = csv.reader(
            itertools.chain([header], stream),
            delimiter=delimiter,
            quotechar=quote,
            quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
            # Spaces after a delimiter are text, unless the header shows that the file was typed with them.
            skipinitialspace=f"{delimiter} " in header,
            strict=True,
        )
        rows = (row for row in reader if len(row) > 1 or "".join(row).strip())
        try:
            names = [name.strip() for name in next(rows, [])]
            if only and names.count(only) != 1:
                raise InputError(f"it needs one column {only!r} (see --text-key and --delimiter), and has {names}")
            if not only and (twice := [name for name in names if name and names.count(name) > 1]):
                raise InputError(f"it has more than one column {twice[0]!r}")
            for row in rows:
                place = f"line {lines_above + reader.line_num}"
                if len(row) != len(names):
                    raise InputError(f"{place} has {len(row)} fields, and the header {len(names)} (see --delimiter)")
                yield place, dict(zip(names, row, strict=True))
        except csv.Error as error:
            raise InputError(f"line {lines_above + reader.line_num} is not CSV (see --delimiter): {error}") from error


def from_arrow(value: Any, kind: Any, key: str) -> Any:
    """Undoes what Arrow's types do to a value: all structs of a column have all keys, and a map is a list of pairs."""
    import pyarrow as pa

    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return nested(value, key)
    if pa.types.is_struct(kind):
        present = (field for field in kind if value[field.name] is not None)
        return {field.name: from_arrow(value[field.name], field.type, field.name) for field in present}
    if pa.types.is_map(kind):
        return {name: from_arrow(item, kind.item_type, key) for name, item in value}
    if isinstance(value, list) and not pa.types.is_primitive(item_kind := kind.value_type):
        return [from_arrow(item, item_kind, key) for item in value]
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def arrow_batches(raw: IO[bytes], kind: str, only: str | None) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if kind == "parquet":
        table = pq.ParquetFile(raw)
        yield from table.iter_batches(batch_size=1024, columns=[only] if only in table.schema_arrow.names else None)
        return
    is_file = raw.read(6) == b"ARROW1"  # Feather is Arrow's file format. `datasets` saves its stream format.
    raw.seek(0)
    reader = pa.ipc.open_file(raw) if is_file else pa.ipc.open_stream(raw)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        for first in range(0, len(batch), 1024):
            yield (batch.select([only]) if only in batch.schema.names else batch).slice(first, 1024)


def arrow_records(raw: IO[bytes], kind: str, only: str | None) -> Records:
    import pyarrow as pa

    rows = itertools.count(1)
    for batch in arrow_batches(raw, kind, only):
        # As bytes, text that is not UTF-8 gets the same treatment as in the other formats.
        texts = (pa.string(), pa.large_string())
        columns = [(column.cast(pa.large_binary()) if column.type in texts else column) for column in batch.columns]
        fields = list(zip(batch.schema.names, batch.schema.types, strict=True))
        for cells in zip(*(column.to_pylist() for column in columns), strict=True):
            place = f"row {next(rows)}"
            try:
                record = {key: from_arrow(cell, kind, key) for (key, kind), cell in zip(fields, cells, strict=True)}
            except InputError as error:
                raise InputError(f"{place}: {error}") from error
            if is_too_deep(record):
                raise InputError(f"{place} {TOO_DEEP}")
            yield place, record


def read_records(path: Path, raw: IO[bytes], kind: str, delimiter: str | None, only: str | None = None) -> Records:
    """`only` names the one key that the caller needs, so that a table's other columns need not be read."""
    if kind == "jsonl":
        return json_records(raw)
    if kind == "csv":
        return csv_records(raw, delimiter or ("\t" if suffix_of(path) == ".tsv" else ","), only)
    return arrow_records(raw, kind, only)
