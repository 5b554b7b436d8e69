#!/usr/bin/env python3
"""Tokenize text or a data set into token files for rhea.

Reads text, JSONL, JSON arrays and CSV (plain, gzip, zstd, xz or bzip2), Parquet and Arrow. Writes OUTPUT/train and
OUTPUT/val in llm.c's format. A text file is one document, and so is each record. Needs the packages in
scripts/requirements.txt.
"""

import argparse
import io
import itertools
import json
import math
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

try:
    import numpy as np
    from documents import InputError, Piece, Reading, list_files, read_pieces
    from numpy.typing import NDArray
    from tokenizers import Tokenizer
    from tqdm import tqdm
except ImportError as missing:
    sys.exit(f"{missing}. Run: python3 -m pip install -r {Path(__file__).with_name('requirements.txt')}")

HEADER_INTS = 256
HEADERS = {2: (20240520, 1), 4: (20240801, 7)}  # Token width: magic number and version.
RECORD_NAME = ".tokenizer.json"  # Hidden, so that no folder or glob takes it for data.
BATCH_CHARACTERS = 1 << 22
SPLIT_TOKENS = 1 << 14  # The validation set is made of runs of this length, spread over the input.
END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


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
        characters += len(piece.ids or piece.text) + 1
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
            if piece.ids:  # They have whatever comes before them already.
                ids += piece.ids if piece.ids[-1] == end else [*piece.ids, end]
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


def prepare(args: argparse.Namespace) -> None:
    files = list_files(args.inputs)
    for name in ("train", "val"):
        if (args.output / name).exists():
            raise InputError(f"{args.output / name} exists. Remove it, or choose another --output.")
    tokenizer = load_tokenizer(args.tokenizer)
    tokenizer.encode_special_tokens = args.special_tokens == "text"
    end = end_token_id(tokenizer, args.end_token or declared_end_token(args.tokenizer))
    vocab_size = max(tokenizer.get_vocab().values()) + 1
    pieces = read_pieces(
        files, Reading(args.format, args.text_key, can_cut_text(tokenizer), vocab_size, args.delimiter)
    )
    if args.special_tokens == "text":
        pieces = noting_special_tokens(pieces, tokenizer)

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
    parser.add_argument("--text-key", default="text", help="the key or column of the text or ids (default: text)")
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


if __name__ == "__main__":
    main()
