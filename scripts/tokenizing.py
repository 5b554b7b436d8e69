"""Loads a tokenizer, and finds out what it puts around a text."""

import itertools
import json
import math
from pathlib import Path
from typing import Any

from documents import InputError
from tokenizers import Tokenizer

END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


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


def tokenizer_record(name: str, tokenizer: Tokenizer, end: int) -> dict[str, Any]:
    """What training holds against the model's tokenizer. A few tokens tell two apart: those whose ids are squares."""
    before, _ = document_frame(tokenizer, end)
    vocab_size = max(tokenizer.get_vocab().values()) + 1
    squares = {root * root for root in range(math.isqrt(vocab_size) + 1)}
    ids = sorted(squares - set(tokenizer.get_added_tokens_decoder()) | {*before, end})
    return {
        "tokenizer": name,
        "vocab_size": vocab_size,
        "bos_token_id": before[0] if before else None,
        "eos_token_id": end,
        "tokens": {token: number for number in ids if (token := tokenizer.id_to_token(number)) is not None},
    }
