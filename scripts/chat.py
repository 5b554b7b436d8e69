"""Turns a conversation into ids by the tokenizer's chat template, with a mask for the assistant's turns."""

import bisect
import functools
import itertools
import os
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from chat_spans import Span
from chat_template import ChatTemplate
from conversations import Conversation, map_strings
from input_files import InputError
from tokenizer_files import TokenizerFiles
from tokenizers import AddedToken, Tokenizer
from tokenizing import special_tokens

# It goes into a special token's text where the data spells one out, to tell that from the template's own tokens. Like
# chat_spans.MARK, it cannot occur in text.
SHIELD = "\ud803"
ANCHOR = "\U0010fffd\U0010fffc"  # Characters for private use.


@dataclass
class EncodedChat:
    remarks: Counter[str]
    ids: list[int] = field(default_factory=list)  # Empty if the conversation is left out.
    mask: bytes = b""  # It has 1 for each token that is trained on.
    stop_ids: set[int] = field(default_factory=set)  # The special tokens that close the answers.
    inner_ids: set[int] = field(default_factory=set)  # Those after which an answer goes on.


class ChatEncoder:
    def __init__(self, files: TokenizerFiles, template: Path | None, end_token: str, parses_special: bool) -> None:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Such as that PyTorch is absent.
        from transformers import AutoTokenizer

        try:
            with files.for_transformers() as source:
                self.tokenizer = AutoTokenizer.from_pretrained(source)
            self.backend: Tokenizer = self.tokenizer.backend_tokenizer
        except Exception as error:  # The library raises no narrower type.
            raise InputError(f"transformers cannot load the tokenizer {files.name!r}: {error}") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        self.tokenizer.eos_token = end_token
        if template:
            self.tokenizer.chat_template = template.read_text(encoding="utf-8-sig")
        if not self.tokenizer.chat_template:
            raise InputError(f"{files.name} has no chat template. Name a file with one in --chat-template.")
        self.template = functools.cache(lambda source: ChatTemplate(self.tokenizer, source))
        self.special = special_tokens(self.backend)
        # The token for unknown characters is special too, but closes nothing, unless it is also the end token.
        self.closers = self.special.keys() - ({self.tokenizer.unk_token_id} - {self.tokenizer.eos_token_id})
        names = sorted(self.special.values(), key=len, reverse=True)
        self.spelled_out = re.compile("|".join(map(re.escape, names))) if names and not parses_special else None

    def encode(self, conversation: Conversation) -> EncodedChat:
        if not any(message["role"] == "assistant" for message in conversation.messages):
            return EncodedChat(Counter(["conversations have no turn of the assistant, and are left out"]))
        plain, conversation = conversation, self.shielded(conversation)
        text, spans = self.template(self.tokenizer.get_chat_template(tools=conversation.tools)).apply(conversation)
        if conversation.remarks != plain.remarks and re.search(r"\\ud803(?!\\ud[c-f])", text):
            raise InputError("the template escapes a special token's text in the data (see --special-tokens parse)")
        shields = [found.start() for found in re.finditer(SHIELD, text)]
        text = text.replace(SHIELD, "")

        def unshielded(position: int) -> int:
            return position - bisect.bisect_left(shields, position)

        ids, offsets = self.tokenize(text, [unshielded(shield) for shield in shields])
        starts, ends = [start for start, _ in offsets], [end for _, end in offsets]
        mask, stop_ids, inner_ids = bytearray(len(ids)), set[int](), set[int]()
        for start, end in ((unshielded(start), unshielded(end)) for start, end in spans if start < end):
            first, last = bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)
            mask[first:last] = b"\1" * (last - first)
            # A token that words follow, such as the end of a thought, does not close the turn.
            specials = [token for token in range(first, last) if ids[token] in self.closers]
            if specials and not any(map(str.isalnum, text[ends[specials[-1]] : end])):
                stop_ids.add(ids[specials.pop()])
            inner_ids.update(ids[token] for token in specials)
        if not any(mask):
            return EncodedChat(Counter(["conversations have no answer that is to be trained on, and are left out"]))
        return EncodedChat(conversation.remarks, ids, bytes(mask), stop_ids, inner_ids)

    def shielded(self, conversation: Conversation) -> Conversation:
        remarks = conversation.remarks.copy()

        def shield(found: re.Match[str]) -> str:
            remarks[f"places spell out {found[0]!r}, which stays text (see --special-tokens parse)"] += 1
            return found[0][0] + SHIELD + found[0][1:]

        change = functools.partial(self.spelled_out.sub, shield) if self.spelled_out else str
        messages, tools, variables = map_strings(
            [conversation.messages, conversation.tools, conversation.variables], change
        )
        return Conversation(messages, conversation.trained, tools, variables, remarks)

    @functools.cached_property
    def speller(self) -> Tokenizer:
        """The tokenizer, but it spells special tokens out. ANCHOR stands in for the special token before a text."""
        speller = Tokenizer.from_str(self.backend.to_str())
        speller.encode_special_tokens = True
        speller.add_tokens([AddedToken(ANCHOR, normalized=False)])
        return speller

    def tokenize(self, text: str, shields: list[int]) -> tuple[list[int], list[Span]]:
        """The ids and their offsets. A special token's text stays text if it has one of `shields` in it."""
        encoding = self.backend.encode(text, add_special_tokens=False)
        if not shields:
            return encoding.ids, encoding.offsets

        def has_shield(start: int, end: int) -> bool:
            return bisect.bisect_right(shields, start) < bisect.bisect_right(shields, end)

        def is_of_template(token: tuple[int, Span]) -> bool:
            number, (start, end) = token
            return text[start:end].strip() == self.special.get(number) and not has_shield(start, end)

        # A tokenizer works on each run of text between special tokens alone, so only runs with a shield are done anew.
        runs = [
            list(run) for _, run in itertools.groupby(zip(encoding.ids, encoding.offsets, strict=True), is_of_template)
        ]
        tokens: list[tuple[int, Span]] = []
        for run, following in itertools.zip_longest(runs, runs[1:]):
            start, end = tokens[-1][1][1] if tokens else 0, following[0][1][0] if following else len(text)
            if not is_of_template(run[0]) and has_shield(start, end):
                anchor = ANCHOR if tokens else ""  # Some tokenizers add a space only at the very start.
                spelled, shift = (
                    self.speller.encode(anchor + text[start:end], add_special_tokens=False),
                    start - len(anchor),
                )
                offsets = [(first + shift, last + shift) for first, last in spelled.offsets]
                run = list(zip(spelled.ids, offsets, strict=True))[bool(anchor) :]
            tokens += run
        return [number for number, _ in tokens], [offset for _, offset in tokens]
