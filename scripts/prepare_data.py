#!/usr/bin/env python3
"""Tokenize text, a data set or conversations into token files for rhea.

Reads text, JSONL, JSON arrays and CSV (plain, gzip, zstd, xz or bzip2), Parquet and Arrow. Writes OUTPUT/train and
OUTPUT/val in llm.c's format. A text file is one document, and so is each record. After a kill, the same command goes on
where it was. Needs the packages in scripts/requirements.txt.
"""

import argparse
import collections
import copy
import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

try:
    from chat import ChatEncoder, EncodedChat
    from documents import Piece, Reading, format_of, read_pieces
    from input_files import InputError, list_files
    from token_folder import Progress, TokenFolder, with_input
    from tokenizer_files import TokenizerFiles
    from tokenizers import Tokenizer
    from tokenizing import document_frame, end_token_id, special_tokens, tokenizer_record
    from tqdm import tqdm
except ImportError as missing:
    sys.exit(f"{missing}. In a virtual environment, run: pip install -r {Path(__file__).with_name('requirements.txt')}")

RECORD_NAME, COPY_NAME = ".tokenizer.json", ".tokenizer"  # Hidden, so that no folder or glob takes them for data.
BATCH_CHARACTERS = min(len(os.sched_getaffinity(0)), 32) << 20
RUN_TOKENS = 1 << 14  # A text that is too long to be held out whole gives runs of this length.
PROGRESS_VERSION = 2  # It changes when a note of progress would mean something else, as when pieces are cut elsewhere.
SETTINGS = ("text_key", "delimiter", "format", "special_tokens", "val_fraction", "shard_tokens", "chat")


def noting_special_tokens(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[Piece]:
    """Passes the pieces on, and says so if one spells out a special token."""
    names = special_tokens(tokenizer).values()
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
        characters += len(piece.ids or piece.text or str(piece.chat)) + 64  # Even an empty piece takes memory.
        if characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def encoded(pieces: Iterable[Piece], encode: Callable[[list[Piece]], Any]) -> Iterator[tuple[list[Piece], Any]]:
    """The tokenizer works on one batch with all cores, while this thread writes the one before and reads the next."""
    queue: collections.deque[tuple[list[Piece], Future[Any]]] = collections.deque()
    with ThreadPoolExecutor(1) as pool:
        for batch in batched(pieces):
            queue.append((batch, pool.submit(encode, batch)))
            if len(queue) > 1:
                yield queue[0][0], queue.popleft()[1].result()
        yield from ((batch, future.result()) for batch, future in queue)


class Split:
    """Deals documents out to train and val. Whether one is held out is decided before its length is known."""

    def __init__(self, folder: TokenFolder, progress: Progress, width: int, args: argparse.Namespace) -> None:
        self.progress, self.fraction = progress, args.val_fraction
        self.train = folder.writer("train", width, args.shard_tokens, progress.train)
        self.val = folder.writer("val", width, args.shard_tokens, progress.val)

    def owed(self, more: int = 0) -> int:
        """The tokens that val lacks, once `more` have come."""
        total = self.progress.train.tokens + self.progress.val.tokens + more
        return int(self.fraction * total) - self.progress.val.tokens

    def add_conversation(self, chat: EncodedChat) -> None:
        self.progress.count(chat.remarks)
        self.progress.stop_ids = sorted({*self.progress.stop_ids, *chat.stop_ids})
        self.progress.inner_ids = sorted({*self.progress.inner_ids, *chat.inner_ids})
        if chat.ids:
            (self.val if self.owed() > 0 else self.train).write_conversation(chat.ids, chat.mask)

    def add(self, ids: list[int], ends_document: bool, in_runs: bool = False) -> None:
        progress = self.progress
        target = progress.open_document or ("runs" if in_runs else "val" if self.owed() > 0 else "train")
        progress.open_document = None if ends_document else target
        if target != "runs":
            (self.val if target == "val" else self.train).write(ids)
            return
        ids = progress.run + ids
        whole = len(ids) // RUN_TOKENS * RUN_TOKENS
        for first in range(0, whole, RUN_TOKENS):
            (self.val if self.owed(RUN_TOKENS) >= RUN_TOKENS else self.train).write(ids[first : first + RUN_TOKENS])
        progress.run = ids[whole:]
        if ends_document:  # The last run settles what is still owed.
            rest, progress.run = progress.run, []
            kept = max(len(rest) - self.owed(len(rest)), 0)
            self.train.write(rest[:kept])
            self.val.write(rest[kept:])

    def flush(self) -> None:
        self.train.flush()
        self.val.flush()


class Preparation:
    """One part of the work: every N-th input."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        part, parts = args.part
        everything = list_files(args.inputs)
        self.files = everything[part::parts]
        self.tokenizer_files = TokenizerFiles(args.tokenizer)
        self.tokenizer = self.tokenizer_files.load()
        self.tokenizer.encode_special_tokens = args.special_tokens == "text"
        self.end = end_token_id(self.tokenizer, args.end_token or self.tokenizer_files.end_token())
        self.end_token = str(self.tokenizer.id_to_token(self.end))
        self.before, self.after = document_frame(self.tokenizer, self.end)
        self.record = tokenizer_record(args.tokenizer, self.tokenizer, self.end)
        self.chat = None
        if args.chat:
            parses_special = args.special_tokens == "parse"
            self.chat = ChatEncoder(self.tokenizer_files, args.chat_template, self.end_token, parses_special)
        vocab_size = self.record["vocab_size"]
        self.reading = Reading(args.format, args.text_key, self.tokenizer, vocab_size, args.delimiter, args.chat)
        # A text file that is larger than all of val should be cannot be held out whole.
        sizes = [path.stat().st_size for path in self.files]
        share = args.val_fraction * sum(sizes)
        self.in_runs = [
            size > share and format_of(path, self.reading) == "text"
            for path, size in zip(self.files, sizes, strict=True)
        ]
        settings = {f"--{key.replace('_', '-')}": getattr(args, key) for key in SETTINGS}
        settings |= {"tokenizer or end token": self.record | {"tokenizer": None}, "number of parts": parts}
        settings["version of this script"] = PROGRESS_VERSION
        settings["chat template"] = self.chat and self.chat.tokenizer.chat_template
        if parts > 1:  # Otherwise the inputs that are still to come may change.
            names = repr([path.name for path in everything]).encode()
            settings["list of inputs"] = hashlib.sha256(names).hexdigest()
        self.folder = TokenFolder(args.output, part, parts, settings)

    def encode(self, batch: list[Piece]) -> Any:
        if self.chat is None:
            return self.tokenizer.encode_batch_fast([piece.text for piece in batch], add_special_tokens=False)
        conversations = []
        for piece, chat in ((piece, piece.chat) for piece in batch if piece.chat):
            try:
                conversations.append(self.chat.encode(chat))
            except Exception as error:  # A template may raise anything.
                raise InputError(f"{self.files[piece.file]}: {piece.place}: {error}") from error
        return conversations

    def write(self, split: Split, piece: Piece, encoding: Any) -> None:
        is_open = split.progress.open_document is not None
        if piece.chat:
            split.add_conversation(encoding)
        elif piece.ids:  # They have whatever comes before them already.
            split.add(piece.ids if piece.ids[-1] == self.end else [*piece.ids, self.end], ends_document=True)
        elif len(encoding) > 0 or is_open or not piece.ends_document:
            ids = encoding.ids
            ids[: piece.repeated] = [] if is_open else self.before
            ids += self.after if piece.ends_document else []
            split.add(ids, piece.ends_document, self.in_runs[piece.file])
        else:
            split.progress.count({"documents are empty, and are left out": 1})

    def tokenize(self) -> None:
        progress, *earlier = self.folder.resume(self.files)
        at_file_start = copy.deepcopy(earlier[0] if earlier else progress)
        if progress.file or progress.piece:
            print(f"Going on after {progress.train.tokens + progress.val.tokens:,} tokens", file=sys.stderr)
            self.folder.note([progress, at_file_start])  # The writers are about to drop what came later.
        split = Split(self.folder, progress, 2 if self.record["vocab_size"] <= 1 << 16 else 4, self.args)

        def go_to_file(file: int) -> None:
            for path in self.files[progress.file + (progress.piece > 0) : file]:  # Those without a piece.
                progress.inputs = with_input(progress.inputs, path)
            progress.file, progress.piece = file, 0

        pieces = read_pieces(self.files, self.reading, progress.file, progress.piece)
        if self.args.special_tokens == "text":
            pieces = noting_special_tokens(pieces, self.tokenizer)
        for batch, encodings in encoded(pieces, self.encode):
            for piece, encoding in zip(batch, encodings, strict=True):
                if piece.number == 0:
                    go_to_file(piece.file)
                    at_file_start = copy.deepcopy(progress)
                    progress.inputs = with_input(progress.inputs, self.files[piece.file])
                self.write(split, piece, encoding)
                progress.piece = piece.number + 1
            split.flush()
            self.folder.note([progress, at_file_start])
        go_to_file(len(self.files))
        split.flush()
        self.folder.note([progress], is_done=True)

    def publish(self) -> None:
        output = self.args.output
        if not (results := self.folder.results()):
            print(f"This part is done. {output / 'train'} appears when all are.")
            return
        train, val = (sum(result[name]["tokens"] for result in results) for name in ("train", "val"))
        remarks = sum((collections.Counter(result["remarks"]) for result in results), collections.Counter[str]())
        for remark, count in sorted(remarks.items()):
            print(f"{count:,} {remark}", file=sys.stderr)
        if train == 0:
            raise InputError("the inputs hold no answer to train on" if self.chat else "the inputs hold no text")
        if self.chat:
            # gpt-oss ends both its earlier answers and its thoughts with one token, so it must not stop there.
            closing, inner = (
                {token for result in results for token in result[key]} for key in ("stop_ids", "inner_ids")
            )
            self.record["stop_token_ids"] = sorted(closing - inner or closing)
            self.tokenizer_files.save_for_chat(output / COPY_NAME, self.chat.tokenizer)
        else:
            self.tokenizer_files.save(output / COPY_NAME, self.tokenizer, {"eos_token": self.end_token})
        (output / RECORD_NAME).write_text(json.dumps(self.record, indent=2) + "\n")
        self.folder.publish()
        print(f"{train:,} training and {val:,} validation tokens are in {output}")
        vocab_size = self.record["vocab_size"]
        print(f"Use --training.dataset_path={output / 'train'} and a model.vocab_size of at least {vocab_size}")


def prepare(args: argparse.Namespace) -> None:
    preparation = Preparation(args)
    try:
        preparation.tokenize()
        preparation.publish()
    finally:
        preparation.folder.close()


def part_of(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or int(found[1]) >= int(found[2]):
        raise argparse.ArgumentTypeError(f"must be K/N with K from 0 to N - 1, such as 0/8, but is {text!r}")
    return int(found[1]), int(found[2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="+", type=Path, help="files or folders")
    parser.add_argument("--output", type=Path, required=True, help="the folder to write")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a hub name, a folder or a tokenizer.json")
    parser.add_argument("--text-key", help="the key or column of the text, ids or turns (default: text, or messages)")
    parser.add_argument("--chat", action="store_true", help="records have messages, for the tokenizer's chat template")
    parser.add_argument("--chat-template", type=Path, help="a Jinja file to use in its place")
    parser.add_argument("--part", type=part_of, default=(0, 1), help="K/N: do every N-th file, from file K on")
    parser.add_argument("--delimiter", help="of CSV (default: a comma, and a tab in .tsv files)")
    parser.add_argument("--end-token", help="closes each document (default: the tokenizer's eos_token)")
    parser.add_argument(
        "--format", choices=["text", "jsonl", "csv", "parquet", "arrow"], help="of all inputs (default: by their names)"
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
    args.chat |= args.chat_template is not None
    args.text_key = args.text_key or (None if args.chat else "text")
    if args.delimiter is not None and len(args.delimiter) != 1:
        parser.error("--delimiter must be one character")
    if not 0 <= args.val_fraction < 1:
        parser.error("--val-fraction must be at least 0 and below 1")
    if not 0 < args.shard_tokens < 1 << 31:
        parser.error("--shard-tokens must be from 1 to 2^31 - 1")
    try:
        prepare(args)
    except (InputError, OSError) as error:
        parser.exit(2 if isinstance(error, InputError) else 1, f"{parser.prog}: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Stopped. The same command goes on from here.\n")


if __name__ == "__main__":
    main()
