#!/usr/bin/env python3
"""Tokenize a multiple-choice or completion task for validation.tasks.

Reads JSON, CSV, Parquet or Arrow whose items have the keys of HellaSwag, ARC, MMLU or LAMBADA, and writes the prompts
that lm-eval would. Needs the packages in scripts/requirements.txt.
"""

import argparse
import itertools
import json
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

try:
    from input_files import FORMATS, InputError, list_files, opened, suffix_of
    from records import Record, nested, read_records
    from tokenizer_files import TokenizerFiles
    from tokenizers import Tokenizer
    from tokenizing import document_frame, end_token_id, shared_length, tokenizer_record
except ImportError as missing:
    sys.exit(f"{missing}. In a virtual environment, run: pip install -r {Path(__file__).with_name('requirements.txt')}")


@dataclass
class Item:
    """A space comes between the prompt and a choice. A completion has one choice."""

    prompt: str
    choices: list[str]
    answer: int
    heading: str = ""  # It stands once, before any examples.


def text_of(value: Any) -> str:
    """A number may stand for its digits, as it does in CSV."""
    if type(value) not in (str, int, float):
        raise TypeError(f"{value!r:.60} is not text")
    return str(value)


def texts_of(value: Any, key: str) -> list[str]:
    if not isinstance(value := nested(value, key), list):
        raise TypeError(f"{key} must be a list")
    return [text_of(item) for item in value]


def question_of(value: Any) -> str:
    if value is None or not text_of(value).strip():
        raise ValueError("its question is empty")
    return text_of(value)


def index_of(value: Any) -> int:
    if not (found := re.fullmatch(r"\s*(\d+)(\.0*)?\s*", str(value))):  # A table may have made a float of it.
        raise ValueError(f"{value!r:.60} is not the number of a choice")
    return int(found[1])


def hellaswag(record: Record) -> Item:
    def tidied(text: str) -> str:
        """The items from WikiHow have marks in brackets."""
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    second = text_of(record["ctx_b"] or "").capitalize()
    prompt = f"{text_of(record['activity_label'])}: {text_of(record['ctx_a'])} {second}"
    return Item(tidied(prompt), list(map(tidied, texts_of(record["endings"], "endings"))), index_of(record["label"]))


def arc(record: Record) -> Item:
    if record.get("choices"):
        question, choices = record["question"], nested(record["choices"], "choices")
    else:  # As AI2's own files have it.
        both = nested(record["question"], "question")
        question, choices = both["stem"], nested(both["choices"], "choices")
    if isinstance(choices, list):
        choices = {key: [nested(choice, "choices")[key] for choice in choices] for key in ("label", "text")}
    labels, texts = texts_of(choices["label"], "label"), texts_of(choices["text"], "text")
    if not len(set(labels)) == len(labels) == len(texts):
        raise ValueError("each choice needs a label of its own")
    return Item(
        f"Question: {question_of(question)}\nAnswer:", texts, labels.index(text_of(record["answerKey"]).strip())
    )


def mmlu(record: Record) -> Item:
    choices, given = texts_of(record["choices"], "choices"), str(record["answer"]).strip()
    letters = [chr(ord("A") + place) for place in range(len(choices))]
    lines = [question_of(record["question"]).strip(), *map("{}. {}".format, letters, choices), "Answer:"]
    answer = letters.index(given) if given in letters else index_of(given)
    subject = (record.get("subject") or "").replace("_", " ")
    heading = f"The following are multiple choice questions (with answers) about {subject}.\n\n"
    return Item("\n".join(lines), letters, answer, heading if subject else "")


def lambada(record: Record) -> Item:
    prompt, _, word = record["text"].rpartition(" ")
    return Item(prompt, [word], 0)


# The first layout whose key an item has.
LAYOUTS: dict[str, Callable[[Record], Item]] = {"endings": hellaswag, "answerKey": arc, "answer": mmlu, "text": lambada}


def item_of(record: Record, layout: Callable[[Record], Item], place: str) -> Item:
    try:
        item = layout(record)
        "".join([item.heading, item.prompt, *item.choices]).encode()
    except UnicodeEncodeError as error:  # With U+FFFD in their place, another text would be scored.
        raise InputError(f"{place} has bytes that are not UTF-8. Save the file as UTF-8.") from error
    except (InputError, KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{place} is not an item of {layout.__name__} with its answer: {cause}") from error
    if not item.prompt.strip() or not all(item.choices) or not 0 <= item.answer < len(item.choices):
        raise InputError(f"{place} has an empty prompt or choice, or its answer is not one of the choices")
    if len(item.choices) == 1 and layout is not lambada:
        raise InputError(f"{place} has only one choice")
    return item


def read_items(source: Path, args: argparse.Namespace) -> list[Item]:
    items, layout, empty = [], None, 0
    for path in list_files([source]):
        kind = args.format or FORMATS.get(suffix_of(path), "jsonl")
        with opened(path) as raw:
            for place, record in read_records(path, raw, kind, args.delimiter):
                if all(value in (None, "") for value in record.values()):
                    empty += 1
                    continue
                layout = layout or next((layout for key, layout in LAYOUTS.items() if key in record), None)
                if layout is None:
                    hint = " (see --delimiter)" if kind == "csv" else ""
                    raise InputError(f"{place} has the keys {list(record)}, and none of {list(LAYOUTS)}{hint}")
                items.append(item_of(record, layout, place))
    if empty:
        print(f"{source}: {empty:,} records are empty, and are left out", file=sys.stderr)
    if not items:
        raise InputError(f"{source}: it has no items")
    return items


def context_of(item: Item, examples: list[Item], shots: int) -> str:
    """The first of the examples are shown, but never the item itself."""
    shown = list(itertools.islice((example for example in examples if example != item), shots))
    if len(shown) < shots:
        raise InputError(f"--shots is {shots}, but only {len(shown)} examples suit the item {item.prompt!r:.60}")
    gap = " " if len(item.choices) > 1 else "  "  # lm-eval adds its space to the one that a completion has already.
    solved = [f"{example.prompt}{gap}{example.choices[example.answer]}\n\n" for example in shown]
    return "".join([item.heading, *solved, item.prompt])


def tokenized(item: Item, context: str, tokenizer: Tokenizer, before: list[int], end: int) -> Record:
    """A choice gets the ids that it adds to the context. White space at the context's end belongs to the choice.

    `before` is what the tokenizer starts a text with, such as BOS. What it ends one with would stand inside the item.
    """
    texts = [context.rstrip(), *(f"{context} {text}" for text in item.choices)]
    start, *encodings = tokenizer.encode_batch(texts, add_special_tokens=False)
    wholes, shared = [encoding.ids for encoding in encodings], len(start)
    if any(whole[:shared] != start.ids for whole in wholes):
        # A token spans the join. The context is then what the choices share, up to where their own text starts.
        within_prompt = sum(last <= len(context) + 1 for _, last in encodings[0].offsets)
        shared = min(shared_length(wholes), within_prompt)
    if not all(whole[shared:] for whole in wholes):
        raise InputError(f"the tokenizer gives no token for one of the choices {item.choices!r:.60}")
    return {
        "context": before + wholes[0][:shared] or [end],  # A model needs one token to predict from.
        "choices": [whole[shared:] for whole in wholes],
        "characters": list(map(len, item.choices)),
        "answer": item.answer,
    }


def prepare(args: argparse.Namespace) -> None:
    if args.output.exists():
        raise InputError(f"{args.output} exists. Remove it, or choose another --output.")
    items = read_items(args.input, args)
    examples = defaultdict(list)
    for example in read_items(args.examples, args) if args.examples else items:
        examples[example.heading].append(example)
    files = TokenizerFiles(args.tokenizer)
    tokenizer = files.load()
    tokenizer.encode_special_tokens = args.special_tokens == "text"
    end = end_token_id(tokenizer, args.end_token or files.end_token())
    before, _ = document_frame(tokenizer, end)
    lines = [{"format": "rhea task 1", "items": len(items), **tokenizer_record(args.tokenizer, tokenizer, end)}]
    for item in items:
        lines.append(tokenized(item, context_of(item, examples[item.heading], args.shots), tokenizer, before, end))
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))
    longest = max(len(line["context"]) + max(map(len, line["choices"])) for line in lines[1:])
    print(f"{len(items):,} items of up to {longest:,} tokens are in {args.output}. Name it in validation.tasks.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path, help="the items: a file, or a folder of files")
    parser.add_argument("--output", type=Path, required=True, help="the file to write, which gives the task its name")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a hub name, a folder or a tokenizer.json")
    parser.add_argument("--end-token", help="if the tokenizer declares none")
    parser.add_argument("--shots", type=int, default=0, help="solved examples before each item (default: 0)")
    parser.add_argument("--examples", type=Path, help="the file that they come from (default: the input)")
    parser.add_argument(
        "--format", choices=sorted(set(FORMATS.values())), help="of the inputs (default: by their names)"
    )
    parser.add_argument("--delimiter", help="of CSV (default: a comma, and a tab in .tsv files)")
    parser.add_argument(
        "--special-tokens",
        choices=["text", "parse"],
        default="text",
        help="whether a special token's text in an item is spelled out (the default) or becomes the token",
    )
    args = parser.parse_args()
    if args.delimiter is not None and len(args.delimiter) != 1:
        parser.error("--delimiter must be one character")
    if args.shots < 0 or (args.examples and args.shots == 0):
        parser.error("--shots must be at least 0, and at least 1 with --examples")
    try:
        prepare(args)
    except (InputError, OSError) as error:
        parser.exit(2 if isinstance(error, InputError) else 1, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
