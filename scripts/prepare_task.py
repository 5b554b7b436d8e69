#!/usr/bin/env python3
"""Tokenize a multiple-choice or completion task for validation.tasks.

Reads JSONL or a JSON array whose items have the keys of HellaSwag, ARC, MMLU or LAMBADA, and writes the prompts that
lm-eval would. Needs the packages in scripts/requirements.txt.
"""

import argparse
import itertools
import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

try:
    from documents import InputError, as_text, json_records, opened
    from tokenizers import Tokenizer
    from tokenizing import declared_end_token, end_token_id, load_tokenizer, tokenizer_record
except ImportError as missing:
    sys.exit(f"{missing}. In a virtual environment, run: pip install -r {Path(__file__).with_name('requirements.txt')}")

Record = dict[str, Any]


@dataclass
class Item:
    """A space comes between the prompt and a choice. A completion has one choice."""

    prompt: str
    choices: list[str]
    answer: int
    heading: str = ""  # It stands once, before any examples.


def hellaswag(record: Record) -> Item:
    def tidied(text: str) -> str:
        """The items from WikiHow have marks in brackets."""
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    prompt = f"{record['activity_label']}: {record['ctx_a']} {record['ctx_b'].capitalize()}"
    return Item(tidied(prompt), list(map(tidied, record["endings"])), int(record["label"]))


def arc(record: Record) -> Item:
    question = record["question"]
    if isinstance(question, dict):  # As AI2's own files have it.
        question, choices = question["stem"], {choice["label"]: choice["text"] for choice in question["choices"]}
    else:
        choices = dict(zip(record["choices"]["label"], record["choices"]["text"], strict=True))
    return Item(f"Question: {question}\nAnswer:", list(choices.values()), list(choices).index(record["answerKey"]))


def mmlu(record: Record) -> Item:
    if not isinstance(record["choices"], list):
        raise TypeError("choices must be a list")
    letters = [chr(ord("A") + place) for place in range(len(record["choices"]))]
    lines = [record["question"].strip(), *map("{}. {}".format, letters, record["choices"]), "Answer:"]
    answer = letters.index(record["answer"]) if record["answer"] in letters else int(record["answer"])
    subject = (record.get("subject") or "").replace("_", " ")
    heading = f"The following are multiple choice questions (with answers) about {subject}.\n\n"
    return Item("\n".join(lines), letters, answer, heading if subject else "")


def lambada(record: Record) -> Item:
    prompt, _, word = record["text"].rpartition(" ")
    return Item(prompt, [word], 0)


# The first layout whose key an item has.
LAYOUTS: dict[str, Callable[[Record], Item]] = {"endings": hellaswag, "answerKey": arc, "answer": mmlu, "text": lambada}


def read_items(path: Path) -> list[Item]:
    items, layout = [], None
    with opened(path) as raw:
        for place, record in json_records(as_text(raw)):
            layout = layout or next((layout for key, layout in LAYOUTS.items() if key in record), None)
            if layout is None:
                raise InputError(f"{place} has the keys {list(record)}, and none of {list(LAYOUTS)}")
            try:
                item = layout(record)
                "".join([item.prompt, *item.choices]).encode()  # Each must be text, and UTF-8.
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise InputError(f"{place} is not an item of {layout.__name__} with its answer: {error!r}") from error
            if not item.prompt.strip() or not all(item.choices) or not 0 <= item.answer < len(item.choices):
                raise InputError(f"{place} has an empty prompt or choice, or its answer is not one of the choices")
            if len(item.choices) == 1 and layout is not lambada:
                raise InputError(f"{place} has only one choice")
            items.append(item)
        if not items:
            raise InputError("it has no items")
    return items


def context_of(item: Item, examples: list[Item], shots: int) -> str:
    """The examples are the first with the item's heading, and never the item itself."""
    suitable = (example for example in examples if example.heading == item.heading and example != item)
    shown = list(itertools.islice(suitable, shots))
    if len(shown) < shots:
        raise InputError(f"--shots is {shots}, but only {len(shown)} examples suit the item {item.prompt!r:.60}")
    gap = " " if len(item.choices) > 1 else "  "  # lm-eval adds its space to the one that a completion has already.
    solved = [f"{example.prompt}{gap}{example.choices[example.answer]}\n\n" for example in shown]
    return "".join([item.heading, *solved, item.prompt])


def tokenized(item: Item, context: str, tokenizer: Tokenizer) -> Record:
    """A choice gets the ids that it adds to the context. White space at the context's end belongs to the choice."""
    start, *wholes = tokenizer.encode_batch_fast([context.rstrip(), *(f"{context} {text}" for text in item.choices)])
    return {
        "context": start.ids,
        "choices": [whole.ids[len(start) :] for whole in wholes],
        "characters": list(map(len, item.choices)),
        "answer": item.answer,
    }


def prepare(args: argparse.Namespace) -> None:
    if args.output.exists():
        raise InputError(f"{args.output} exists. Remove it, or choose another --output.")
    items = read_items(args.input)
    examples = read_items(args.examples) if args.examples else items
    tokenizer = load_tokenizer(args.tokenizer)
    end = end_token_id(tokenizer, args.end_token or declared_end_token(args.tokenizer))
    lines = [{"format": "rhea task 1", "items": len(items), **tokenizer_record(args.tokenizer, tokenizer, end)}]
    lines += [tokenized(item, context_of(item, examples, args.shots), tokenizer) for item in items]
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))
    longest = max(len(line["context"]) + max(map(len, line["choices"])) for line in lines[1:])
    print(f"{len(items):,} items of up to {longest:,} tokens are in {args.output}. Name it in validation.tasks.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path, help="the items")
    parser.add_argument("--output", type=Path, required=True, help="the file to write, which gives the task its name")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a hub name, a folder or a tokenizer.json")
    parser.add_argument("--end-token", help="if the tokenizer declares none")
    parser.add_argument("--shots", type=int, default=0, help="solved examples before each item (default: 0)")
    parser.add_argument("--examples", type=Path, help="the file that they come from (default: the input)")
    args = parser.parse_args()
    if args.shots < 0 or (args.examples and args.shots == 0):
        parser.error("--shots must be at least 0, and at least 1 with --examples")
    try:
        prepare(args)
    except (InputError, OSError) as error:
        parser.exit(2 if isinstance(error, InputError) else 1, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
