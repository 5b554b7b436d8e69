"""The copy of the tokenizer that lies beside prepared data."""

import json
import shutil
import subprocess
import sys

import pytest
from running import SCRIPTS, prepare, read_tokens, save_records
from transformers import AutoTokenizer

TEXT = "the café is open in 1987"


@pytest.mark.parametrize("config", [None, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}])
@pytest.mark.parametrize("chat", [False, True])
def test_transformers_loads_the_ids_that_were_used(tmp_path, tokenizer_file, config, chat):
    shutil.copy(tokenizer_file, tmp_path / "mine.json")
    (tmp_path / "a.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}{{ eos_token }}")
    if config:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    source = save_records(tmp_path / "a.jsonl", [{"text": TEXT, "messages": [{"role": "assistant", "content": TEXT}]}])
    result = prepare(source, tmp_path / "mine.json", *[f"--chat-template={tmp_path / 'a.jinja'}"] * chat)
    assert result.returncode == 0, result.stderr
    copy = AutoTokenizer.from_pretrained(tmp_path / "out/.tokenizer")
    assert [*copy.encode(TEXT), copy.eos_token_id] == read_tokens(tmp_path / "out/train").tolist()
    assert ("stop_token_ids" in json.loads((tmp_path / "out/.tokenizer.json").read_text())) == chat


def test_the_other_files_are_copied_and_name_the_end_token_that_was_used(tmp_path, tokenizer_file):
    files = {"merges.txt": "#", "chat_template.jinja": "a", "additional_chat_templates/loud.jinja": "b"}
    (tmp_path / "words/additional_chat_templates").mkdir(parents=True)
    shutil.copy(tokenizer_file, tmp_path / "words")
    for name, text in (files | {"special_tokens_map.json": '{"eos_token": "a"}', "model.safetensors": ""}).items():
        (tmp_path / "words" / name).write_text(text)
    (tmp_path / "a.txt").write_text(TEXT)
    assert prepare(tmp_path / "a.txt", tmp_path / "words", "--end-token=<|endoftext|>").returncode == 0
    copy = tmp_path / "out/.tokenizer"
    assert {name: (copy / name).read_text() for name in files} == files
    assert not (copy / "model.safetensors").exists()
    assert AutoTokenizer.from_pretrained(copy).eos_token == "<|endoftext|>"


def test_plain_text_is_prepared_without_importing_transformers(tmp_path, tokenizer_file):
    (tmp_path / "a.txt").write_text(TEXT)
    options = [tmp_path / "a.txt", "--tokenizer", tokenizer_file, "--output", tmp_path / "out"]
    command = [sys.executable, "-X", "importtime", SCRIPTS / "prepare_data.py", *options]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "tokenizers" in imports and "transformers" not in imports
