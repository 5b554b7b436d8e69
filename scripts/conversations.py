"""Brings a record in any of the common layouts of chat data into one form: the messages that chat templates take."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from input_files import STRAY, InputError
from records import Record, nested

Message = dict[str, Any]

ROLES = {  # Other tools' names for the roles.
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response"), "tool"),
    **{role: role for role in ("system", "developer", "ipython", "environment")},
}
TURN_LISTS = ("messages", "conversations", "conversation")
PAIRS = (("prompt", "completion"), ("prompt", "chosen"), ("prompt", "response"), ("instruction", "output"))
LOSS_FLAGS = ("weight", "train", "training", "loss", "loss_mask")
FLAG_VALUES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
PYTHON_TURNS = re.compile(r"""\[(\{'|'\{")(role|content|from)\b""")  # As pandas writes a list of turns into CSV.
TEMPLATE_VARIABLES = ("documents", "enable_thinking", "reasoning_effort")


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    trained: list[bool] = field(default_factory=list)  # For each message, whether the record allows a loss on it.
    tools: list[Record] | None = None
    variables: Record = field(default_factory=dict)  # For the template, such as enable_thinking.
    remarks: Counter[str] = field(
        default_factory=Counter
    )  # What was left out or changed. Each reads on from its count.


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def object_of(value: Any, key: str) -> Record:
    """A copy without the keys that are null, since tables cannot tell those from absent ones."""
    if not isinstance(value := nested(value, key), dict):
        raise InputError(f"{key!r} needs an object where it has {value!r:.60}")
    return {name: item for name, item in value.items() if item is not None}


def objects_of(value: Any, key: str) -> list[Record]:
    value = nested(value, key) or []
    if isinstance(value, dict):  # It is one object alone, or a list for each key, as older `datasets` saves a list.
        lengths = {len(column) if isinstance(column, list) else -1 for column in value.values()}
        is_columns = len(lengths) == 1 and lengths != {-1}
        rows = zip(*value.values(), strict=True) if is_columns else [value.values()]
        value = [dict(zip(value, row, strict=True)) for row in rows]
    if not isinstance(value, list):
        raise InputError(f"{key!r} needs a list, but has {value!r:.60}")
    return [object_of(item, key) for item in value]


def take_first(source: Record, keys: tuple[str, ...]) -> Any:
    return next((source.pop(key) for key in keys if key in source), None)


def take_loss_flag(turn: Record) -> bool | None:
    flags = []
    for key in (key for key in LOSS_FLAGS if key in turn):
        value = turn.pop(key)
        if str(value).lower() not in FLAG_VALUES:
            raise InputError(f"a turn's {key!r} is {value!r:.60}. A turn is trained on or not, so it must be 0 or 1.")
        flags.append(FLAG_VALUES[str(value).lower()])
    return all(flags) if flags else None


def call_of(call: Record) -> Record:
    """Its arguments become an object. OpenAI's API gives them as JSON text."""
    function = object_of(call["function"], "function") if "function" in call else call
    if "name" not in function:
        raise InputError(f"a tool call has no 'name': {call!r:.60}")
    if "parameters" not in function:
        arguments = nested(function.get("arguments"), "arguments")
        if not isinstance(arguments, dict | list | None):
            raise InputError(f"a tool call's 'arguments' must be an object, but are {arguments!r:.60}")
        function["arguments"] = {} if arguments is None else arguments
    return call | {"function": function} if "function" in call else function


def content_of(content: Any, role: str) -> tuple[Any, str]:
    """The text of a turn, and any reasoning that is among its parts. A tool's result may be any JSON value."""
    parts = [content] if isinstance(content, dict) else content
    is_typed = isinstance(parts, list) and all(isinstance(part, dict) and "type" in part for part in parts)
    if role == "tool" and not (is_typed and any(part["type"] == "text" for part in parts)):
        return content, ""
    if not isinstance(parts, list):
        if not isinstance(content, str) and type(content) not in (int, float):
            raise InputError(f"a turn's 'content' must be text, but is {content!r:.60}")
        return str(content), ""
    texts: list[str] = []
    thoughts: list[str] = []
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type") or "text"
        text = part.get("text") if part.get("text") is not None else part.get("thinking")
        if kind not in ("text", "input_text", "output_text", "thinking", "reasoning") or not isinstance(text, str):
            raise InputError(f"a turn's 'content' has a part of type {kind!r} that is not text: {part!r:.60}")
        (thoughts if kind in ("thinking", "reasoning") else texts).append(text)
    return "".join(texts), "".join(thoughts)


def add_turn(conversation: Conversation, turn: Record, is_prompt: bool) -> None:
    """Keys that mean nothing here stay in the message, since a template may know them."""
    speaker = take_first(turn, ("role", "from"))
    if not isinstance(speaker, str):
        raise InputError(f"a turn needs a 'role' or 'from', but has the keys {list(turn)}")
    role = ROLES.get(speaker.strip().lower(), speaker)
    if role not in ROLES:
        conversation.remarks[f"turns have the role {role!r:.40}, which is not trained on"] += 1
    flag = take_loss_flag(turn)
    if flag and role != "assistant":
        conversation.remarks[f"turns of the role {role!r:.40} ask for a loss, which only the assistant's get"] += 1
    content = take_first(turn, ("content", "value", "text"))
    calls = objects_of(turn.pop("tool_calls", None), "tool_calls")
    functions = objects_of(turn.pop("function_call", None), "function_call")
    if speaker in ("function_call", "tool_call"):  # ShareGPT has the call as the turn's text.
        functions, content = functions + objects_of(content, speaker), None
    calls += [{"type": "function", "function": function} for function in functions]
    content, thoughts = content_of("" if content is None else content, role)

    message = {"role": role, "content": content, **turn}
    if thoughts:
        message["reasoning_content"] = message.get("reasoning_content", "") + thoughts
    if calls:
        message["tool_calls"] = [call_of(call) for call in calls]
    if content == "" and len(message) == 2:
        conversation.remarks[f"turns of the role {role!r:.40} are empty"] += 1
    conversation.messages.append(message)
    conversation.trained.append(flag is not False and not is_prompt)


def turns_of(value: Any, key: str, role: str) -> list[Record]:
    """One side of a prompt and its answer. It is the text of one turn, or a list of turns, perhaps as JSON text."""
    if isinstance(value, list | dict) or (isinstance(value, str) and PYTHON_TURNS.match(value)):
        return objects_of(value, key)
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(InputError):  # An answer may look like JSON, or be JSON that holds no turns.
            turns = objects_of(value, key)
            if turns and all(str(turn.get("role", turn.get("from"))).lower() in ROLES for turn in turns):
                return turns
    return turns_of_text(value, role)


def turns_of_text(text: Any, role: str) -> list[Record]:
    return [{"role": role, "content": text}]


def take_turns(record: Record, key: str | None, keys: list[str]) -> tuple[list[Record], list[Record]]:
    """The turns that are only a prompt, and those that follow. `keys` has the record's empty keys too."""
    for name in [key] if key else TURN_LISTS:
        if name in record:
            turns = objects_of(record.pop(name), name)
            # A preference record of ShareGPT has its last answer apart.
            if "chosen" in record and name == "conversations":
                return turns, turns_of(record.pop("chosen"), "chosen", "assistant")
            return [], turns
    for question, answer in () if key else PAIRS:
        if question in record and answer in record:
            prompt = record.pop(question)
            if question == "instruction" and "input" in record:  # Alpaca's layout.
                prompt = f"{prompt}\n\n{record.pop('input')}"
            reply = record.pop(answer)
            if question == "instruction" and isinstance(prompt, str) and isinstance(reply, str):
                return turns_of_text(prompt, "user"), turns_of_text(reply, "assistant")
            asked, turns = turns_of(prompt, question, "user"), turns_of(reply, answer, "assistant")
            # Text that answers text stays text, even if it spells out turns. A preference record does mix the two.
            if isinstance(reply, str) and answer != "chosen" and asked == turns_of_text(prompt, "user"):
                return asked, turns_of_text(reply, "assistant")
            repeats_prompt = len(turns) > 1 and turns[0].get("role") in ("system", "user")
            return [] if repeats_prompt else asked, turns
    if not key and "chosen" in record and not re.match(r"\s*Human:", str(record["chosen"])):
        return [], objects_of(record.pop("chosen"), "chosen")
    layouts = [(key,)] if key else [*((name,) for name in TURN_LISTS), *PAIRS]
    if any(set(layout) <= set(keys) for layout in layouts):
        return [], []
    wanted = repr(key) if key else "'messages', 'conversations', or 'prompt' with 'completion'"
    raise InputError(f"it has no conversation under {wanted} (see --text-key and --delimiter); its keys are {keys}")


def conversation_of(stored: Record, key: str | None = None) -> Conversation:
    """`key` names the list of turns. Without it, the record's keys tell its layout."""
    conversation = Conversation()
    record = {name: value for name, value in stored.items() if value not in (None, "")}  # CSV has no null.
    prompt, rest = take_turns(record, key, list(stored))
    system = take_first(record, ("system", "system_prompt"))
    if system is not None and not any(turn.get("content", turn.get("value")) == system for turn in (prompt + rest)[:1]):
        prompt = turns_of_text(system, "system") + prompt
    # A record can be switched off as a whole. An answer that is labelled false is an example of what not to say.
    switches = [name for name in (*LOSS_FLAGS, *["label"] * ("completion" in stored)) if name in record]
    flags = [FLAG_VALUES[str(record.pop(name)).lower()] for name in switches if is_flag(record[name])]
    for number, turn in enumerate(prompt + rest):
        add_turn(conversation, turn, is_prompt=number < len(prompt) or not all(flags))

    tools = objects_of(record.pop("tools", None), "tools")
    tools += [{"type": "function", "function": tool} for tool in objects_of(record.pop("functions", None), "functions")]
    conversation.tools = [tool_of(tool) for tool in tools] or None
    conversation.variables = object_of(record.pop("chat_template_kwargs", {}), "chat_template_kwargs")
    for name in (name for name in TEMPLATE_VARIABLES if name in record):
        conversation.variables.setdefault(name, variable_of(record.pop(name), name))
    conversation.remarks.update(f"records have the key {name!r:.40}, which is not used" for name in record)

    def mended(text: str) -> str:
        text, count = STRAY.subn("\ufffd", text)
        if count:
            conversation.remarks["bytes are not UTF-8, and became U+FFFD"] += count
        return text

    parts = map_strings([conversation.messages, conversation.tools, conversation.variables], mended)
    conversation.messages, conversation.tools, conversation.variables = parts
    return conversation


def is_flag(value: Any) -> bool:
    return str(value).lower() in FLAG_VALUES


def tool_of(tool: Record) -> Record:
    """The schema of its parameters becomes an object."""
    if "function" in tool:
        return tool | {"function": tool_of(object_of(tool["function"], "function"))}
    return tool | {"parameters": nested(tool["parameters"], "parameters")} if "parameters" in tool else tool


def variable_of(value: Any, name: str) -> Any:
    """In CSV, even a list or false is text."""
    if name == "documents" and isinstance(value, str) and value.startswith("["):
        return nested(value, name)
    return FLAG_VALUES[value.lower()] if isinstance(value, str) and is_flag(value) else value
