"""Turns text files and records into the pieces that prepare_data.py tokenizes."""

import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from conversations import Conversation, conversation_of
from input_files import FORMATS, STRAY, InputError, as_text, opened, suffix_of
from records import Record, nested, read_records
from tokenizers import Tokenizer
from tqdm import tqdm

PIECE_CHARACTERS = 1 << 16
LONGEST_PIECE = 1 << 22
OVERLAP = 64  # How many characters on either side of a cut can bear on the tokens there.
WORD_EDGE = re.compile(r"\b|(?<=\S) ")


@dataclass
class Piece:
    """A document, or part of a long one."""

    text: str
    ends_document: bool = True
    repeated: int = 0  # How many of its first tokens are of text that the piece before had too.
    ids: list[int] | None = None  # In place of the text, if it is tokenized already.
    chat: Conversation | None = None  # In place of the text.
    place: str = ""  # Of a conversation in its file.
    file: int = 0  # The number of the input.
    number: int = 0  # Of the piece in that input.


@dataclass
class Reading:
    """How the inputs are read."""

    format: str | None  # None goes by each file's name.
    key: str | None  # None is for conversations, whose keys tell their layout.
    tokenizer: Tokenizer
    vocab_size: int
    delimiter: str | None = None
    is_chat: bool = False


def find_cut(text: str, start: int, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """The edge of a word after `start` that no token spans, and the number of tokens in the overlap before it."""
    for found in itertools.islice(WORD_EDGE.finditer(text, max(start, OVERLAP), len(text) - OVERLAP), 32):
        cut = found.start()
        around = STRAY.sub("\ufffd", text[cut - OVERLAP : cut + OVERLAP])
        before, both = (tokenizer.encode(part, add_special_tokens=False).ids for part in (around[:OVERLAP], around))
        if both[: len(before)] == before:
            return cut, len(before)
    return None


def cut_into_pieces(chunks: Iterable[str], tokenizer: Tokenizer) -> Iterator[Piece]:
    """A tokenizer needs some hundred bytes for each character, so a long document goes through it in pieces.

    Each piece starts with the end of the one before, and the tokens of that overlap are dropped. So what a tokenizer
    does to the start of a text, such as adding a space, does not show, and the ids are those of the whole document.
    """
    rest, repeated = "", 0
    for chunk in chunks:
        rest += chunk
        if len(rest) <= PIECE_CHARACTERS:
            continue
        found = find_cut(rest, len(rest) - 1024, tokenizer) or find_cut(rest, len(rest) - len(chunk), tokenizer)
        if found or len(rest) > LONGEST_PIECE:
            cut, overlap_tokens = found or (len(rest), 0)
            yield Piece(rest[:cut], ends_document=False, repeated=repeated)
            rest, repeated = rest[cut - OVERLAP :] if found else "", overlap_tokens
    yield Piece(rest, repeated=repeated)


def is_json_object(line: str) -> bool:
    try:
        return line.lstrip().startswith("{") and isinstance(nested(line, "line"), dict)
    except InputError:
        return False


def text_pieces(raw: IO[bytes], reading: Reading) -> Iterator[Piece]:
    with as_text(raw) as stream:
        if reading.format is None and is_json_object(stream.readline(LONGEST_PIECE)):
            raise InputError("its first line is a JSON object. Say what it holds with --format jsonl or --format text.")
    with as_text(raw) as stream:
        yield from cut_into_pieces(iter(lambda: stream.read(PIECE_CHARACTERS), ""), reading.tokenizer)


def record_pieces(record: Record, reading: Reading) -> Iterable[Piece]:
    """Under the key, a record has text, nothing, or a list of ids."""
    key = reading.key
    if key not in record:
        hint = "--chat" if record.keys() & {"messages", "conversations", "completion"} else "--text-key"
        raise InputError(f"has no text under {key!r} (see {hint}); its keys are {list(record)}")
    value = record[key]
    if isinstance(value, str) and key.endswith(("ids", "tokens")) and re.fullmatch(r"\[[\d,\s]*\]", value):
        value = nested(value, key)
    if isinstance(value, str) and len(value) > PIECE_CHARACTERS:
        chunks = (value[first : first + PIECE_CHARACTERS] for first in range(0, len(value), PIECE_CHARACTERS))
        return cut_into_pieces(chunks, reading.tokenizer)
    if isinstance(value, str | None):
        return [Piece(value or "")]
    if not isinstance(value, list) or not all(type(item) is int for item in value):
        raise InputError(f"has no text or ids under {key!r} (see --text-key and --chat), but {value!r:.60}")
    if value and not 0 <= min(value) <= max(value) < reading.vocab_size:
        raise InputError(f"has an id outside the {reading.vocab_size} of the tokenizer (see --tokenizer)")
    return [Piece("", ids=value)]


def format_of(path: Path, reading: Reading) -> str:
    return reading.format or FORMATS.get(suffix_of(path), "text")


def file_pieces(path: Path, raw: IO[bytes], reading: Reading) -> Iterator[Piece]:
    kind = format_of(path, reading)
    if kind == "text":
        if reading.is_chat:
            raise InputError("--chat reads JSON, CSV, Parquet and Arrow (see --format)")
        yield from text_pieces(raw, reading)
        return
    for place, record in read_records(path, raw, kind, reading.delimiter, None if reading.is_chat else reading.key):
        try:
            if reading.is_chat:
                yield Piece("", chat=conversation_of(record, reading.key), place=place)
            else:
                yield from record_pieces(record, reading)
        except InputError as error:
            raise InputError(f"{place}{':' * reading.is_chat} {error}") from error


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
                        strays -= len(STRAY.findall(piece.text, 0, OVERLAP)) if piece.repeated else 0
                        piece.text, count = STRAY.subn("\ufffd", piece.text)
                        strays += count
                    if number % 16 == 0:
                        bar.update(max(before + os.lseek(raw.fileno(), 0, os.SEEK_CUR) - bar.n, 0))
                    yield piece
            bar.update(before + sizes[file] - bar.n)
            if strays:
                bar.write(f"{path}: {strays} bytes are not UTF-8, and became U+FFFD", file=sys.stderr)
