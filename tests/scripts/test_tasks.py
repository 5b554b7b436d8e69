import json

import pytest
from running import CONTAINERS, run, save_records
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        ([{"prompt": "a"}], [], "none of"),
        ([{"question": "", "choices": ["b", "c"], "answer": 1}], [], "question is empty"),
        ([{"question": "a", "choices": ["b", "c"], "answer": 0.5}], [], "0.5' is not the number"),
        ([{"text": "word"}], [], "empty prompt"),
        ([{"text": "a b"}, {"question": "c"}], [], "line 2 is not an item of lambada"),
        ([{"question": "a", "choices": ["b", "c"], "answer": 2}], [], "not one of the choices"),
        ([{"activity_label": "a", "ctx_a": "b", "ctx_b": "c", "endings": ["d", "e"], "label": ""}], [], "its answer"),
        ([{"text": "a b"}, {"text": "c d"}], ["--shots=2"], "only 1 examples"),
    ],
)
def test_a_bad_task_is_named(tmp_path, tokenizer_file, items, options, message):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, items)))
    common = ["--tokenizer", tokenizer_file, "--output", tmp_path / "task.jsonl"]
    result = run("prepare_task.py", tmp_path / "a.jsonl", *common, *options)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "task.jsonl").exists()


ARC = {"question": "Honey?", "choices": {"text": ["Ants", "Bees"], "label": ["1", "2"]}, "answerKey": "2"}
LAYOUTS = [
    (ARC, "Question: Honey?\nAnswer:", ["Ants", "Bees"]),
    (
        {"question": {"stem": "Legs?", "choices": [{"text": 6, "label": 1}, {"text": 8, "label": 2}]}, "answerKey": 2},
        "Question: Legs?\nAnswer:",
        ["6", "8"],
    ),
    ({"question": "Honey?", "choices": ["Ants", "Bees"], "answer": 1}, "Honey?\nA. Ants\nB. Bees\nAnswer:", ["A", "B"]),
    (
        {"activity_label": "Tea", "ctx_a": "It boils.", "ctx_b": "she", "endings": ["flies", "pours"], "label": 1},
        "Tea: It boils. She",
        ["flies", "pours"],
    ),
    ({"text": "the mill is open"}, "the mill is", ["open"]),
]


def only_item(source, tokenizer, *options):
    output = source.with_name("task.out")
    result = run("prepare_task.py", source, "--tokenizer", tokenizer, "--output", output, *options)
    assert result.returncode == 0, result.stderr
    _, item = map(json.loads, output.read_text().splitlines())
    return item


@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.parametrize(("record", "prompt", "choices"), LAYOUTS)
def test_every_container_gives_the_same_item(tmp_path, tokenizer_file, name, record, prompt, choices):
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    assert only_item(save_records(tmp_path / name, [record]), tokenizer_file) == {
        "context": tokenizer.encode(prompt).ids,
        "choices": [tokenizer.encode(f" {choice}").ids for choice in choices],
        "characters": list(map(len, choices)),
        "answer": len(choices) - 1,
    }


def byte_tokenizer(merges):
    names = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


@pytest.mark.parametrize(
    ("record", "merges", "context", "choices"),
    [
        (ARC, [(":", "Ġ"), (":Ġ", "B")], "Question: Honey?\nAnswer", [": Ants", ": Bees"]),
        (ARC, [(":", "Ġ")], "Question: Honey?\nAnswer: ", ["Ants", "Bees"]),
        ({"text": "it is open"}, [("s", "Ġ"), ("sĠ", "o")], "it i", ["s open"]),
        ({"text": "a bc"}, [("a", "Ġ"), ("aĠ", "b")], "</s>", ["a bc"]),
    ],
)
def test_a_token_that_spans_the_join_goes_to_the_choice(tmp_path, record, merges, context, choices):
    tokenizer = byte_tokenizer(merges)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    item = only_item(save_records(tmp_path / "a.jsonl", [record]), tmp_path)
    assert tokenizer.decode_batch([item["context"], *item["choices"]], False) == [context, *choices]


@pytest.mark.parametrize(("choice", "ends"), [("text", 0), ("parse", 1)])
def test_an_item_has_bos_and_no_end_token_that_it_did_not_ask_for(tmp_path, choice, ends):
    tokenizer = byte_tokenizer([])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    source = save_records(tmp_path / "a.jsonl", [{"text": "</s> is open"}])
    item = only_item(source, tmp_path, "--special-tokens", choice)
    assert tokenizer.decode_batch([item["context"], *item["choices"]], False) == ["<s></s> is", " open"]
    assert item["context"].count(1) == ends
