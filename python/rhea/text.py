"""A Hugging Face folder's tokenizer, for `rhea generate --prompt`."""

from pathlib import Path

from tokenizers import Tokenizer


def tokenizer_in(folder: str) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def encode(folder: str, text: str) -> list[int]:
    return list(tokenizer_in(folder).encode(text).ids)


def decode(folder: str, ids: list[int]) -> str:
    return str(tokenizer_in(folder).decode(ids))
