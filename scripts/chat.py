"""Turns a conversation into ids by the tokenizer's chat template, with a mask for the assistant's turns."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from documents import InputError

GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")
ADVICE = "Give a template that has the assistant's turns in {% generation %} blocks, with --chat-template."


class ChatEncoder:
    def __init__(self, tokenizer: str, template: Path | None) -> None:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Such as that PyTorch is absent.
        from transformers import AutoTokenizer

        try:
            folder = Path(tokenizer).parent if Path(tokenizer).is_file() else tokenizer
            self.tokenizer = AutoTokenizer.from_pretrained(folder)
        except Exception as error:  # The library raises no narrower type.
            raise InputError(f"transformers cannot load the tokenizer {tokenizer!r}: {error}") from error
        if template:
            self.tokenizer.chat_template = template.read_text(encoding="utf-8-sig")
        if not self.tokenizer.chat_template:
            raise InputError(f"{tokenizer} has no chat template. Name a file with one in --chat-template.")

    def encode(self, messages: list[dict[str, Any]], tools: Any) -> tuple[list[int], bytes]:
        """The mask has 1 for each token that the assistant wrote."""
        if not any(message["role"] == "assistant" for message in messages):
            return [], b""
        if GENERATION_TAG.search(self.tokenizer.get_chat_template(tools=tools)):
            marked = self.tokenizer.apply_chat_template(messages, tools=tools, return_assistant_tokens_mask=True)
            return marked["input_ids"], bytes(marked["assistant_masks"])

        # Most templates mark nothing. A turn is then what it adds to the prompt that asks for it.
        def rendered(count: int, prompts: bool) -> str:
            options = {"tools": tools, "tokenize": False, "add_generation_prompt": prompts}
            return str(self.tokenizer.apply_chat_template(messages[:count], **options))

        text = rendered(len(messages), prompts=False)
        encoding = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = np.array(encoding["offset_mapping"]).T
        mask = np.zeros(len(starts), np.uint8)
        for turn in (turn for turn, message in enumerate(messages) if message["role"] == "assistant"):
            if turn == 0:
                raise InputError(f"the assistant speaks first, so no prompt shows where its turn starts. {ADVICE}")
            prompt, answered = rendered(turn, prompts=True), rendered(turn + 1, prompts=False)
            if not (text.startswith(answered) and answered.startswith(prompt)):
                raise InputError(f"the template writes a turn differently once others follow it. {ADVICE}")
            mask[np.searchsorted(ends, len(prompt), "right") : np.searchsorted(starts, len(answered))] = 1
        return encoding["input_ids"], mask.tobytes()
