"""Conversations, against transformers' apply_chat_template and its masks."""

import json
import random
import re

import numpy as np
import prepare_data
import pytest
from running import CONTAINERS, prepare, read_tokens, save_records
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase

SPECIAL = ["<|eos|>", "<|start|>", "<|end|>"]
EOS, START, END = range(3)
BODY = "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"


def template_of(answer=BODY + "<|end|>\n", loop="{% for m in messages %}", prompt="", other="{{ m.content }}"):
    """[[ and ]] enclose what should be trained on. For the reference they become a generation block."""
    return (
        "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
        + loop
        + "{{ '<|start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}[["
        + answer
        + "]]{% else %}"
        + other
        + "<|end|>\n{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n"
        + prompt
        + "{% endif %}"
    )


def unmarked(template):
    return template.replace("[[", "").replace("]]", "")


def marked(template):
    return template.replace("[[", "{% generation %}").replace("]]", "{% endgeneration %}")


PLAIN = template_of()
THINKING = template_of("{% if loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}" + BODY + "<|end|>")
LAST_ENDS = template_of(BODY + "{{ eos_token if loop.last else '<|end|>\n' }}")
TEMPLATES = {
    "plain": PLAIN,
    "only the last turn thinks": THINKING,
    "the last turn has another end": LAST_ENDS,
    "the prompt opens a thought": template_of(prompt="<think>"),
    "text is trimmed": template_of("{{ m.content | trim }}<|end|>"),
    "a loop over numbers": template_of(
        BODY + "{{ '!' if loop.last }}<|end|>", "{% for i in range(messages | length) %}{% set m = messages[i] %}"
    ),
    "a macro and a first pass": "{% macro say(m) -%}\n  {{ m.content }}\n{%- endmacro %}{% for m in messages[::-1] %}"
    "{% if m.role == 'user' %}{% break %}{% endif %}{% endfor %}"
    + template_of("{{ say(m) }}{{ '!' if loop.last }}<|end|>"),
    "the question has the prompt": "{% for m in messages %}{% if m.role == 'assistant' %}[[ {{ m.content }}<|eos|>]]"
    "{% else %}(ask){{ m.content }}(/ask){% endif %}{% endfor %}",
    "the messages are copies": template_of(loop="{% for m in copies.all %}").replace(
        "{% for t",
        "{% set copies = namespace(all=[]) %}{% for m in messages %}"
        "{% set copies.all = copies.all + [dict(m)] %}{% endfor %}{% for t",
    ),
}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


ASK, ANSWER = turn("user", "Spider?"), turn("assistant", "Eight.")
TIDE = {"name": "tide", "parameters": {"type": "object", "properties": {"at": {"type": "number"}}}}
CALLING = {
    "messages": [
        ASK,
        turn("assistant", "", tool_calls=[call("tide", {"at": 55.95})]),
        turn("tool", '{"m": 4}'),
        ANSWER,
    ],
    "tools": [{"type": "function", "function": TIDE}],
}


class Chats:
    def __init__(self, folder):
        self.folder, self.count = folder, 0
        names = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
        tokenizer = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        self.use(tokenizer)

    def use(self, tokenizer):
        tokenizer.add_special_tokens(SPECIAL)
        tokenizer.save(str(self.folder / "tokenizer.json"))
        config = {"eos_token": "<|eos|>", "tokenizer_class": "PreTrainedTokenizerFast"}
        (self.folder / "tokenizer_config.json").write_text(json.dumps(config))
        self.reference = AutoTokenizer.from_pretrained(self.folder)

    def run(self, records, template=PLAIN, *options, name="a.jsonl"):
        self.count += 1
        work = self.folder / str(self.count)
        work.mkdir()
        (work / "a.jinja").write_text(unmarked(template))
        self.out = work / "out"
        done = prepare(save_records(work / name, records), self.folder, "--chat-template", work / "a.jinja", *options)
        self.said = done.stderr
        return done.returncode

    def prepared(self, *arguments, **keywords):
        assert self.run(*arguments, **keywords) == 0, self.said
        return read_tokens(self.out / "train").tolist(), list((self.out / "train/000000.bin.mask").read_bytes())

    def trained(self, *arguments):
        ids, mask = self.prepared(*arguments)
        return self.reference.decode(np.array(ids)[np.array(mask) > 0].tolist())

    def expected(self, records, template=PLAIN):
        options = {"chat_template": marked(template), "return_assistant_tokens_mask": True}
        ids, mask = [], []
        for record in records:
            result = self.reference.apply_chat_template(record["messages"], tools=record.get("tools"), **options)
            ids, mask = ids + result["input_ids"], mask + result["assistant_masks"]
        return ids, mask


@pytest.fixture
def chats(tmp_path):
    return Chats(tmp_path)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("form", [unmarked, marked])
def test_ids_and_masks_are_those_of_transformers(chats, name, form):
    chance, records = random.Random(4), [CALLING] if "tool_calls" in TEMPLATES[name] else []
    for _ in range(12):
        roles = [chance.choice(["user", "system"]), *chance.choices(["user", "assistant"], k=chance.randrange(6))]
        words = ["assistant\n", " ", "<b>", "Eight.", "☕", "{{ x }}"]
        turns = [turn(role, "".join(chance.choices(words, k=3))) for role in [*roles, "assistant", "user"]]
        records.append({"messages": turns[: chance.choice([-1, None])]})
    assert chats.prepared(records, form(TEMPLATES[name])) == chats.expected(records, TEMPLATES[name])


def test_the_assistant_may_speak_first(chats):
    template = template_of(loop="{% for m in messages %}{{ 'Be brief.' if loop.first }}")
    records = [{"messages": [ANSWER, ASK, ANSWER]}]
    assert chats.prepared(records, template) == chats.expected(records, template)


def test_a_loop_may_name_its_message_by_number(chats):
    template = "{% for i in range(messages | length) %}{{ messages[i].content }}{{ '!' if loop.last }}{% endfor %}"
    assert chats.trained([{"messages": [ASK, ANSWER] * 2}], template) == "Eight.Eight.!"


def test_an_end_token_after_the_loop_is_trained_on(chats):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}{{ eos_token if not add_generation_prompt }}"
    assert chats.trained([{"messages": [ASK, ANSWER] * 2}], template) == "Eight.Eight.<|eos|>"


def test_a_template_that_hides_its_turns_is_refused(chats):
    assert chats.run([{"messages": [ASK, ANSWER]}], "{{ messages | reverse | map(attribute='content') | join }}") == 2
    assert re.search("a.jsonl: line 1: .*{% generation %}", chats.said)


def test_a_long_conversation_is_rendered_no_more_often_than_a_short_one(chats, monkeypatch):
    calls, original = [], PreTrainedTokenizerBase.apply_chat_template

    def counting(*arguments, **keywords):
        calls[-1] += 1
        return original(*arguments, **keywords)

    monkeypatch.setattr(PreTrainedTokenizerBase, "apply_chat_template", counting)
    for answers in (1, 300):
        calls.append(0)
        chats.prepared([{"messages": [ASK, ANSWER] * answers}], THINKING)
    assert calls[0] == calls[1] > 0


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_conversations(chats, name):
    other = [ASK, turn("assistant", "", tool_calls=[call("bus", {"line": "green"})])]
    records = [CALLING, {"messages": other}, {"messages": [ASK, ANSWER]}]
    assert chats.prepared([*records, {"messages": None, "id": 1}], name=name) == chats.expected(records)
    assert "1 conversations have no turn" in chats.said


def share_gpt(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


SIMPLE, INSTRUCTED = {"messages": [ASK, ANSWER]}, {"messages": [turn("system", "Be brief."), ASK, ANSWER]}
FUNCTION = {"name": "tide", "arguments": '{"at":55.95}'}
LAYOUTS = [
    ({"conversations": share_gpt(("human", "Spider?"), ("gpt", "Eight.")), "system": "Be brief."}, INSTRUCTED),
    ({"messages": {"role": ["User", "Assistant"], "content": ["Spider?", "Eight."]}}, SIMPLE),
    ({"messages": [json.dumps(ASK), json.dumps(ANSWER)]}, SIMPLE),
    ({"messages": [turn("user", parts("Spi", "der?")), turn("assistant", parts("Eight."), tool_calls=None)]}, SIMPLE),
    ({"prompt": "Spider?", "completion": "Eight."}, SIMPLE),
    (
        {"prompt": "Spider?", "completion": '{"from": "Leith"}'},
        {"messages": [ASK, turn("assistant", '{"from": "Leith"}')]},
    ),
    ({"prompt": [ASK], "chosen": [ANSWER], "rejected": [turn("assistant", "Six.")]}, SIMPLE),
    ({"prompt": "Spider?", "chosen": [ASK, ANSWER], "rejected": [ASK, turn("assistant", "Six.")]}, SIMPLE),
    ({"instruction": "Spider?", "input": "", "output": "Eight."}, SIMPLE),
    (
        {
            "messages": [ASK, turn("assistant", None, function_call=FUNCTION), turn("function", {"m": 4}), ANSWER],
            "functions": [TIDE],
        },
        CALLING,
    ),
    (
        {
            "conversations": share_gpt(
                ("human", "Spider?"),
                ("function_call", json.dumps(FUNCTION)),
                ("observation", '{"m": 4}'),
                ("gpt", "Eight."),
            ),
            "tools": json.dumps(CALLING["tools"]),
        },
        CALLING,
    ),
    (
        {"messages": [ASK, turn("assistant", None, tool_calls=json.dumps([FUNCTION]))]},
        {"messages": CALLING["messages"][:2]},
    ),
]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize(("record", "meaning"), LAYOUTS)
def test_other_tools_layouts_mean_the_same(chats, name, record, meaning):
    assert chats.prepared([record], name=name) == chats.expected([meaning])


@pytest.mark.parametrize("form", [unmarked, marked])
@pytest.mark.parametrize("flag", [{"weight": 0}, {"train": False}, {"loss": 0.0}])
def test_what_is_switched_off_is_read_but_not_trained_on(chats, form, flag):
    wrong = turn("assistant", "Six.")
    records = [
        {"messages": [ASK, wrong | flag, ASK, ANSWER | {"weight": 1}]},
        {"prompt": [ASK, wrong, ASK], "completion": [ANSWER]},
        {"messages": [ASK, wrong]} | flag,
        {"prompt": "Spider?", "completion": "Six.", "label": False},
    ]
    assert chats.trained(records, form(PLAIN)) == "Eight.<|end|>\n" * 2
    assert read_tokens(chats.out / "train").tolist() == chats.expected([{"messages": [ASK, wrong, ASK, ANSWER]}] * 2)[0]
    assert "2 conversations have no answer" in chats.said


@pytest.mark.parametrize(
    ("template", "answer", "trained"),
    [
        (THINKING, ANSWER | {"thinking": "Count."}, "<think>Count.</think>Eight.<|end|>"),
        (
            template_of("{% if m.content is none %}{{ '(' + m.tool_calls[0].function.arguments }}{% endif %}"),
            CALLING["messages"][1],
            '({"at": 55.95}',
        ),
        (template_of("{% for part in m.content %}{{ part.text }}{% endfor %}"), ANSWER, "Eight."),
    ],
)
def test_a_template_gets_the_form_that_it_writes(chats, template, answer, trained):
    assert chats.trained([{"messages": [ASK, answer]}], template) == trained


def test_variables_reach_the_template_and_its_prompt(chats):
    skip = "{{ '<think></think>' if enable_thinking is false }}"
    records = [SIMPLE | {"chat_template_kwargs": {"enable_thinking": False}}]
    assert chats.trained(records, template_of(skip + BODY, prompt=skip)) == "Eight."
    assert "<think></think>Eight." in chats.reference.decode(read_tokens(chats.out / "train").tolist())


@pytest.mark.parametrize("keys", [("prompt", "completion"), ("instruction", "output")])
def test_text_that_answers_text_stays_text(chats, keys):
    log = json.dumps([turn("assistant", "x")])
    assert chats.trained([dict(zip(keys, ("Write a chat log.", log), strict=True))]) == log + "<|end|>\n"


def test_a_call_that_the_template_drops_is_no_empty_answer(chats):
    template = template_of("{{ m.content }}<|end|>")
    assert chats.trained([CALLING], template) == "Eight.<|end|>"


def test_whatever_does_not_reach_the_text_is_named(chats):
    template = template_of("{{ m.content }}", other="{{ m.content if m.role == 'user' }}").partition("{% endfor %}")[2]
    more = [turn("critic", "Hm."), turn("user", "Why?", name="Ann"), ANSWER | {"reasoning_content": "Count."}]
    record = CALLING | {"messages": CALLING["messages"] + more, "rejected": "No.", "chat_template_kwargs": {"mood": 1}}
    chats.prepared([record] * 2, template)
    for name in ("tool", "critic", "name", "reasoning_content", "tool_calls", "tools", "rejected", "mood"):
        assert re.search(f"^2 .*'{name}'", chats.said, re.MULTILINE), name
    chats.prepared([CALLING])
    assert "which" not in chats.said


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [turn("user", [{"type": "image_url"}]), ANSWER]}, "'image_url'"),
        ({"messages": [ASK, ANSWER | {"weight": 0.5}]}, "'weight' is 0.5"),
        ({"messages": [ASK, turn("assistant", "", tool_calls=[call("tide", "{at")])]}, "'arguments' is text, but not"),
        ({"messages": [{"content": "Spider?"}]}, "needs a 'role'"),
        ({"messages": "[" * 5000}, "nested more than 100"),
        ({"prompt": str([ASK]), "completion": "Eight."}, "'prompt' is text, but not JSON"),
        ({"dialogue": [ASK]}, "--text-key"),
        ({"chosen": "\n\nHuman: Hi\n\nAssistant: Yes"}, "has no conversation"),
        (SIMPLE | {"chat_template_kwargs": {"chat_template": "a"}}, "cannot set 'chat_template'"),
    ],
)
def test_a_bad_conversation_is_named_with_its_place(chats, record, message):
    assert chats.run([SIMPLE, record]) == 2
    assert re.search(f"a.jsonl: line 2: .*{message}", chats.said), chats.said


def test_a_special_tokens_text_stays_text_unless_asked(chats):
    answer = turn("assistant", "<|eos|>", tool_calls=[call("say", {"<|start|>": "<|end|><|end|>"})])
    records = [{"messages": [turn("user", "What is <|end|> for?"), answer]}]
    ids, mask = chats.expected(records)
    assert chats.prepared(records, PLAIN, "--special-tokens=parse") == (ids, mask)
    assert chats.trained(records) == chats.reference.decode(np.array(ids)[np.array(mask) > 0].tolist())
    ours = read_tokens(chats.out / "train").tolist()
    assert chats.reference.decode(ours) == chats.reference.decode(ids)
    assert [token for token in ours if token <= END] == [START, END, START, END]
    assert "3 places spell out '<|end|>'" in chats.said


def test_text_that_is_spelled_out_gets_no_space_that_other_text_would_not(chats):
    names = [*SPECIAL, *"▁\n<|>?.abcdefghijklmnopqrstuvwxyzES"]
    tokenizer = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    chats.use(tokenizer)
    ids, _ = chats.expected([{"messages": [turn("user", "<|enz|>"), ANSWER]}])
    expected = [names.index("d") if token == names.index("z") else token for token in ids]
    assert chats.prepared([{"messages": [turn("user", "<|end|>"), ANSWER]}])[0] == expected


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        (PLAIN, [END]),
        (LAST_ENDS, [EOS, END]),
        (template_of("<|start|>" + BODY), []),
        (template_of("{{ 'hm<|end|>' if loop.last }}" + BODY + "{{ eos_token if loop.last else '<|end|>' }}"), [EOS]),
    ],
)
def test_the_record_has_the_tokens_that_closed_answers(chats, template, stops):
    chats.prepared([{"messages": [ASK, ANSWER] * 2}], template)
    assert json.loads((chats.out / ".tokenizer.json").read_text())["stop_token_ids"] == stops


def test_stop_tokens_and_counts_outlast_parts_and_restarts(chats, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare_data, "BATCH_CHARACTERS", 1)
    (tmp_path / "in").mkdir()
    (tmp_path / "chat_template.jinja").write_text(unmarked(LAST_ENDS))
    save_records(tmp_path / "in/0.jsonl", [{"messages": [ASK, ANSWER, ASK], "id": 1}] * 4)
    save_records(tmp_path / "in/1.jsonl", [SIMPLE | {"id": 1}])
    (tmp_path / "in/2.jsonl").write_text("{")
    assert prepare(tmp_path / "in", tmp_path, "--chat", "--part=0/2").returncode == 2
    save_records(tmp_path / "in/2.jsonl", [SIMPLE])
    assert "Going on" in prepare(tmp_path / "in", tmp_path, "--chat", "--part=0/2").stderr
    assert "5 records have the key 'id'" in prepare(tmp_path / "in", tmp_path, "--chat", "--part=1/2").stderr
    assert json.loads((tmp_path / "out/.tokenizer.json").read_text())["stop_token_ids"] == [EOS, END]


def test_the_tokenizers_copy_writes_conversations_as_the_data_has_them(chats, tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    for name in ("chat_template.jinja", "additional_chat_templates/tool_use.jinja"):
        (tmp_path / name).write_text("another")
    ids, _ = chats.prepared([CALLING], LAST_ENDS, "--end-token=<|start|>")
    copy = AutoTokenizer.from_pretrained(chats.out / ".tokenizer")
    assert copy.apply_chat_template(CALLING["messages"], tools=CALLING["tools"])["input_ids"] == ids
    assert copy.eos_token_id == ids[-1] == START
