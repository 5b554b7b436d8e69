"""Finds out what a tokenizer puts around a text, and what tells it from others."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from input_files import InputError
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


def shared_length(sequences: Sequence[Sequence[object]]) -> int:
    """Of the longest start that all have in common."""
    return len(list(itertools.takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))))


def special_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    return {number: token.content for number, token in tokenizer.get_added_tokens_decoder().items() if token.special}


def end_token_id(tokenizer: Tokenizer, name: str | None) -> int:
    """Without a name, one of the usual ones. A special token comes before an ordinary one that is spelled alike."""
    special = set(special_tokens(tokenizer).values())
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
