"""Renders a conversation with one chat template, and finds out what that template takes and what it leaves out."""

import contextlib
import functools
import itertools
import json
import re
from collections import Counter
from datetime import datetime
from typing import Any

from chat_spans import (
    GENERATION_TAG,
    Frame,
    Render,
    Span,
    Stretch,
    added_span,
    frame_of,
    marked_spans,
    trace,
    traced_spans,
    with_tracing,
)
from conversations import REASONING_KEYS, Conversation, Message
from input_files import InputError
from records import Record

TAG = "\ud802"  # Like chat_spans.MARK, it cannot occur in text.
QUESTION, ANSWER = {"role": "user", "content": "Xq1"}, {"role": "assistant", "content": "Xa1"}
FUNCTION = {"name": "Xf", "arguments": {"Xk": "Xv"}}
CALL_ID = "call00001"  # Mistral's templates demand nine characters.
CALL = {"id": CALL_ID, "type": "function", "function": FUNCTION}
RESULT = {"role": "tool", "name": "Xf", "tool_call_id": CALL_ID, "content": "Xr1"}
# These would be taken by apply_chat_template, and not by the template.
RESERVED = re.compile(
    r"messages|conversation|tools|rhea|strftime_now|chat_template|add_generation_prompt|continue_final_message"
    r"|tokenize|tokenizer_kwargs|padding|truncation|max_length|return_.*"
)


def as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def with_arguments_as_text(call: Record) -> Record:
    if "function" in call:
        return call | {"function": with_arguments_as_text(call["function"])}
    return call | {"arguments": as_json(call["arguments"])} if "arguments" in call else call


class ChatTemplate:
    """Templates disagree on the form of their input. Small samples tell which form this one writes properly."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self.source, self.traced_source = source, with_tracing(source)
        # The clock stands still, so that a template which prints the time writes the same text twice.
        options = {"chat_template": source, "tokenize": False, "strftime_now": datetime.now().strftime}
        self.render = functools.partial(tokenizer.apply_chat_template, **options)
        self.frame = functools.lru_cache(64)(self.learn_frame)

        parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in (QUESTION, ANSWER)]
        self.needs_parts = not self.writes("Xa1", QUESTION, ANSWER) and self.writes("Xa1", *parts)
        self.knows_developer = self.writes("Xs", {"role": "developer", "content": "Xs"}, QUESTION, ANSWER)
        self.reasoning_keys = [key for key in REASONING_KEYS if self.writes("Xt", QUESTION, ANSWER | {key: "Xt"})]
        forms = itertools.product(("", None), (CALL, with_arguments_as_text(CALL)))
        calls = [{"role": "assistant", "content": content, "tool_calls": [call]} for content, call in forms]
        self.calling = next((turn for turn in calls if self.writes("Xv", QUESTION, turn)), calls[0])
        self.writes_calls = self.writes("Xv", QUESTION, self.calling)
        self.needs_argument_text = self.calling["tool_calls"] != [CALL]
        self.takes_bare_calls = self.writes("Xv", QUESTION, self.calling | {"tool_calls": [FUNCTION]})
        self.takes_result_objects = self.writes('"Xr1"', QUESTION, self.calling, RESULT | {"content": {"Xr": "Xr1"}})

    def writes(self, word: str, *messages: Message) -> bool:
        """Whether the word comes out, and not as a part of Python's spelling of a list or a dict."""
        with contextlib.suppress(Exception):  # A template may raise anything.
            text = self.render(list(messages))
            return word in text and f"'{word}'" not in text
        return False

    def adapted(self, message: Message) -> Message:
        message = dict(message)
        if message["role"] == "developer" and not self.knows_developer:
            message["role"] = "system"
        given = [key for key in REASONING_KEYS if message.get(key)]
        if given and self.reasoning_keys and not set(given) & set(self.reasoning_keys):
            message[self.reasoning_keys[0]] = message.pop(given[0])
        if not self.takes_result_objects:
            message["content"] = as_json(message["content"])
        if self.needs_parts:
            message["content"] = [{"type": "text", "text": as_json(message["content"])}]
        if calls := message.get("tool_calls"):
            if not self.takes_bare_calls:
                calls = [call if "function" in call else self.wrapped(call) for call in calls]
            message["tool_calls"] = list(map(with_arguments_as_text, calls)) if self.needs_argument_text else calls
            message["content"] = message["content"] or self.calling["content"]
        return message

    @staticmethod
    def wrapped(call: Record) -> Record:
        outer: Record = {key: call[key] for key in ("id", "type") if key in call}
        return {"type": "function", **outer, "function": {key: call[key] for key in call if key not in outer}}

    def learn_frame(self, variables: str) -> Frame:
        """The prompt for an answer can depend on variables, such as enable_thinking."""
        again = [QUESTION | {"content": "Xq2"}, ANSWER | {"content": "Xa2"}]
        samples: list[list[Message]] = [[QUESTION, ANSWER, *again], [QUESTION, self.calling, RESULT, ANSWER]]
        samples = [[self.adapted(message) for message in sample] if self.needs_parts else sample for sample in samples]
        return frame_of(functools.partial(self.render, **json.loads(variables)), self.traced_source, samples)

    def apply(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The text, and the parts of it that are trained on. What the text lacks is added to the remarks."""
        for name in conversation.variables:
            if RESERVED.fullmatch(name):
                raise InputError(f"'chat_template_kwargs' cannot set {name!r}")
        messages = [self.adapted(message) for message in conversation.messages]
        render = functools.partial(self.render, tools=conversation.tools, **conversation.variables)
        text = render(messages)
        conversation.remarks += self.omissions(render, messages, conversation)
        answers = {turn for turn, message in enumerate(messages) if message["role"] == "assistant"}

        # A call that the template drops would leave an empty answer, and teach the model to say nothing.
        is_trained = [
            flag and (self.writes_calls or bool(message["content"]) or not message.get("tool_calls"))
            for flag, message in zip(conversation.trained, conversation.messages, strict=True)
        ]
        traced_text = None
        stretches: list[Stretch] = []
        with contextlib.suppress(Exception):  # The marks can upset a template that works on its own output.
            traced_text, stretches = trace(render, self.traced_source, messages)
        if GENERATION_TAG.search(self.source):
            if traced_text != text:
                raise InputError("the template changes the text of its {% generation %} blocks after it writes them")
            return text, marked_spans(stretches, answers, is_trained)
        spans: dict[int, list[Span]] = {}
        if traced_text == text:
            settings = {name: value for name, value in conversation.variables.items() if name != "documents"}
            spans = traced_spans(text, stretches, answers, self.frame(json.dumps(settings)))
        trained = [turn for turn in sorted(answers) if is_trained[turn]]
        return text, [
            span for turn in trained for span in spans.get(turn) or [added_span(render, text, messages, turn)]
        ]

    def omissions(self, render: Render, messages: list[Message], conversation: Conversation) -> Counter[str]:
        """Renders once more with a tag on each value, and names the values whose tags do not come out."""
        lost: Counter[str] = Counter()
        names: list[str] = []

        def tag(name: str) -> str:
            names.append(name)
            return f"{TAG}{len(names) - 1}{TAG}"

        def tagged_function(item: Record, name: str) -> Record:
            if "function" in item:
                return item | {"function": tagged_function(item["function"], name)}
            return item | {"name": f"{item['name']}{tag(name)}"} if "name" in item else item

        def tagged(key: str, value: Any, role: str) -> Any:
            name = f"turns of the role {role!r:.40} have {key!r:.40}"
            if key == "tool_calls":
                return [tagged_function(call, "calls are under 'tool_calls'") for call in value]
            if key in ("role", "id", "tool_call_id") or (key == "name" and role == "tool") or not value:
                return value  # They only tie a result to its call.
            if isinstance(value, str):
                thought, closing, rest = value.partition("</think>")
                return thought + (tag(f"{name} with a <think> block") if closing else "") + closing + rest + tag(name)
            if key not in self.source:
                lost[name] += 1
            return value

        copies = [{key: tagged(key, value, turn["role"]) for key, value in turn.items()} for turn in messages]
        tools = [tagged_function(tool, "definitions are under 'tools'") for tool in conversation.tools or []]
        try:
            text = render(copies, tools=tools or None)
        except Exception:  # The template knows a value by its exact spelling.
            return Counter(["conversations could not be checked for values that the chat template leaves out"])
        written = {int(number) for number in re.findall(rf"(?:{TAG}|\\ud802)(\d+)(?:{TAG}|\\ud802)", text)}
        lost.update(name for number, name in enumerate(names) if number not in written)
        lost.update(f"records set {name!r:.40}" for name in conversation.variables if name not in self.source)
        return Counter({f"{name}, which the chat template leaves out": count for name, count in lost.items()})
