"""Finds the parts of a rendered conversation that the assistant wrote.

Most chat templates mark nothing, and many write a turn differently once others follow it, so comparing the text
before and after a turn does not find it. But a template writes its turns in a loop. So a copy of the template gets a
call at each loop, which prints a mark whenever the turn changes. One rendering then tells which turn wrote what.
"""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from conversations import Message
from input_files import InputError
from tokenizing import shared_length

Span = tuple[int, int]  # Of characters.
Render = Callable[..., str]  # Takes messages and the keywords of apply_chat_template.

MARK = "\ud801"  # Half of a surrogate pair, which no text has once its stray bytes are replaced.
GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
STATEMENT = re.compile(
    r"\{%(?P<open>[-+]?)(?P<body>\s*(?:for\s+(?P<items>[\w\s,()]+?)\s+in\b.*?|set\s+(?P<name>\w+)\s*=.*?"
    r"|(?P<word>endfor|generation|endgeneration)\s*))(?P<close>[-+]?)%\}",
    re.DOTALL,
)
WORDS = re.compile(r"<[^<>\s]*>|\w+|.", re.DOTALL)  # A tag such as <think> counts as one.
ADVICE = "Give a template that has the assistant's turns in {% generation %} blocks, with --chat-template."


def with_tracing(template: str) -> str:
    """The same template, with calls of a Tracer. The outermost tags keep the signs that strip white space."""

    def traced(found: re.Match[str]) -> str:
        body = found["body"]
        if found["items"]:
            items = found["items"]
            # A loop over numbers names its message as messages[i].
            lookup = re.compile(rf"(?<![\w.])(\w[\w.]*)\[\s*{re.escape(items)}\s*\]").search(template, found.end())
            if lookup and re.search(r"\bin\s+range\(", body):
                items = f"({lookup[1]} or [])[{items}]"
            statements = ["print rhea.begin_loop()", body, f"print rhea.next_item({items})"]
        elif found["name"]:
            statements = [body, f"print rhea.bind({found['name']})"]
        elif found["word"] == "endgeneration":
            statements = ["print rhea.generate(false)", body]
        else:
            statements = [body, "print rhea.end_loop()" if found["word"] == "endfor" else "print rhea.generate(true)"]
        return f"{{%{found['open']} {' %}{% '.join(statements)} {found['close']}%}}"

    return STATEMENT.sub(traced, template)


class Tracer:
    """A pass through a loop belongs to the first message that it names, or else to the turn of the loop around it."""

    def __init__(self, messages: list[Message], marks_turns: bool) -> None:
        self.marks_turns = marks_turns  # If not, only the {% generation %} blocks get marks.
        self.numbers = {id(message): number for number, message in enumerate(messages)}
        self.loops: list[int | None] = []
        self.is_generating = False
        self.states: list[tuple[int | None, bool]] = [(None, False)]  # For the text before each mark, and after all.

    def mark(self) -> str:
        state = next((turn for turn in reversed(self.loops) if turn is not None), None), self.is_generating
        if state == self.states[-1] or not (self.marks_turns or self.is_generating != self.states[-1][1]):
            return ""
        self.states.append(state)
        return f"{MARK}{len(self.states) - 1}{MARK}"

    def begin_loop(self) -> str:
        self.loops.append(None)
        return ""

    def next_item(self, *values: Any) -> str:
        self.loops[-1] = None
        return self.bind(*values)

    def bind(self, *values: Any) -> str:
        if self.loops and self.loops[-1] is None:
            self.loops[-1] = next((self.numbers[id(value)] for value in values if id(value) in self.numbers), None)
        return self.mark()

    def end_loop(self) -> str:
        self.loops.pop()
        return self.mark()

    def generate(self, is_generating: bool) -> str:
        self.is_generating = is_generating
        return self.mark()


@dataclass
class Stretch:
    """Text that one turn wrote without a break."""

    turn: int | None
    is_generated: bool  # Whether it is in a {% generation %} block.
    start: int
    end: int


def trace(render: Render, traced_template: str, messages: list[Message]) -> tuple[str, list[Stretch]]:
    tracer = Tracer(messages, marks_turns=not GENERATION_TAG.search(traced_template))
    parts = ["0", *render(messages, chat_template=traced_template, rhea=tracer).split(MARK)]
    stretches: list[Stretch] = []
    for state, text in zip(parts[::2], parts[1::2], strict=True):
        turn, is_generated = tracer.states[int(state)]
        start = stretches[-1].end if stretches else 0
        if stretches and (stretches[-1].turn, stretches[-1].is_generated) == (turn, is_generated):
            stretches[-1].end += len(text)
        elif text:
            stretches.append(Stretch(turn, is_generated, start, start + len(text)))
    return "".join(parts[1::2]), stretches


@dataclass
class Frame:
    """What a template puts around an answer."""

    prompts: list[
        str
    ]  # The starts of a turn that the model is given, such as "<|im_start|>assistant\n". Longest first.
    endings: list[str]  # What the model writes after its turn's pass through the loop, such as an end token. Likewise.


def frame_of(render: Render, traced_template: str, samples: list[list[Message]]) -> Frame:
    """Learns it from small conversations, in each of which no two turns have the same text."""
    prompts, endings = set(), set()
    for messages in samples:
        with contextlib.suppress(Exception):  # A template may refuse a sample, such as one with tools.
            text, stretches = trace(render, traced_template, messages)
            for turn in (turn for turn, message in enumerate(messages) if message["role"] == "assistant"):
                own = next(stretch for stretch in stretches if stretch.turn == turn)
                # Texts are compared from the previous turn on, since earlier turns may be written differently.
                content = messages[turn - 1]["content"]
                previous = content if isinstance(content, str) else content[0]["text"]
                between, written = text[: own.start].rpartition(previous)[2], text[own.start : own.end]
                asking = render(messages[:turn], add_generation_prompt=True).rpartition(previous)[2]
                if asking.startswith(between):
                    # A prompt may go further than a stored answer does, and open a thought, for example.
                    words = WORDS.findall(asking, len(between))
                    prompts |= {"".join(words), "".join(words[: shared_length([words, WORDS.findall(written)])])}
                answered = render(messages[: turn + 1]).rpartition(previous)[2]
                if answered.startswith(between + written):
                    endings.add(answered.removeprefix(between + written))
            if stretches[-1].turn is None:
                endings.add(text[stretches[-1].start :])
    return Frame(sorted(prompts - {""}, key=len, reverse=True), sorted(endings - prompts, key=len, reverse=True))


def traced_spans(text: str, stretches: list[Stretch], answers: set[int], frame: Frame) -> dict[int, list[Span]]:
    spans: dict[int, list[Span]] = {}
    for stretch in stretches:
        if stretch.turn not in answers or stretch.turn is None:
            continue
        start, end = stretch.start, stretch.end
        if stretch.turn not in spans:
            # The loop's first pass may write more before the prompt, such as a default system turn.
            places = [(text.find(prompt, start, end), prompt) for prompt in frame.prompts]
            found = [(place, prompt) for place, prompt in places if place == start or (place > 0 and stretch.turn == 0)]
            if found:
                place, prompt = min(found, key=lambda pair: pair[0])
                start = place + len(prompt)
        spans.setdefault(stretch.turn, []).append((start, end))
    for parts in spans.values():
        start, end = parts[-1]
        parts[-1] = start, end + next((len(ending) for ending in frame.endings if text.startswith(ending, end)), 0)
    return spans


def marked_spans(stretches: list[Stretch], answers: set[int], trained: list[bool]) -> list[Span]:
    """Those of the template's {% generation %} blocks."""
    blocks = [stretch for stretch in stretches if stretch.is_generated]
    if not all(trained[turn] for turn in answers) and any(block.turn is None for block in blocks):
        if len(blocks) != len(answers):
            raise InputError("a turn is not to be trained on, but the template does not show which text is that turn's")
        return [(block.start, block.end) for block, turn in zip(blocks, sorted(answers), strict=True) if trained[turn]]
    return [(block.start, block.end) for block in blocks if block.turn not in answers or trained[block.turn or 0]]


def added_span(render: Render, text: str, messages: list[Message], turn: int) -> Span:
    """For a template that does not write its turns in a loop: a turn is what it adds to the prompt that asks for it."""
    if turn == 0:
        raise InputError(f"the assistant speaks first, so no prompt shows where its turn starts. {ADVICE}")
    prompt, answered = render(messages[:turn], add_generation_prompt=True), render(messages[: turn + 1])
    if not (text.startswith(answered) and answered.startswith(prompt)):
        raise InputError(f"the template does not show which text is that of turn {turn + 1}. {ADVICE}")
    return len(prompt), len(answered)
