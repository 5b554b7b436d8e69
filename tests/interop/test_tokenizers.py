"""A tokenizer's way from prepare_data.py through training into an export, against the transformers library."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TEXT = "the river rose in 1987 and the mill stood still for 240 days"
SMALL = ["--model.dim=32", "--model.n_layers=1", "--model.n_heads=2", "--model.vocab_size=320"]
ONE_STEP = ["--training.seq_len=8", "--training.steps=1", "--training.local_batch_size=1"]
EXPORTING = [*ONE_STEP, "--training.dataset=random", "--checkpoint.enable", "--checkpoint.last_save_in_hf"]


def save_tokenizer(folder, text=TEXT, **settings):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=320, special_tokens=["<pad>", "<end>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator([text] * 9, trainer)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def prepare(tokenizer, output, *options):
    source = output.with_suffix(".txt")
    source.write_text(TEXT * 20)
    script = Path(__file__).parents[2] / "scripts/prepare_data.py"
    subprocess.run([sys.executable, script, source, "--tokenizer", tokenizer, "--output", output, *options], check=True)
    return output / "train"


@pytest.mark.parametrize("family", ["--model.qk_norm=false", "--model.qkv_bias", "--model.qk_norm"])
def test_an_export_tokenizes_chats_and_stops_as_its_tokenizer_did(rhea, tmp_path, family):
    tokenizer = save_tokenizer(tmp_path / "words", eos_token={"content": "<end>", "__type": "AddedToken"})
    (tmp_path / "words/config.json").write_text('{"model_type": "gpt2"}')
    (tmp_path / "words/chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    (tmp_path / "words/additional_chat_templates").mkdir()
    (tmp_path / "words/additional_chat_templates/loud.jinja").write_text("{{ messages[0].content | upper }}")
    rhea("train", *SMALL, *EXPORTING, family, f"--model.hf_assets_path={tmp_path / 'words'}")
    for trust in (None, True):
        exported = AutoTokenizer.from_pretrained(tmp_path / "run/hf", trust_remote_code=trust)
        assert exported.encode(TEXT) == tokenizer.encode(TEXT).ids
        chat = [{"role": "user", "content": "hi"}]
        assert exported.apply_chat_template(chat, tokenize=False) == "hi<end>"
        assert exported.apply_chat_template(chat, tokenize=False, chat_template="loud") == "HI"
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "run/hf").generation_config.eos_token_id == 1


@pytest.mark.parametrize(
    ("overrides", "length"),
    [([], 100), (["--training.seq_len=128"], 128), (["--model.rope_scaling.factor=16"], 16 * 32)],
)
def test_an_export_has_the_context_length_of_its_source(rhea, tmp_path, overrides, length):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    rope = {"rope_type": "llama3", "rope_theta": 1e4, **scaling}
    config = AutoConfig.for_model("llama", vocab_size=320, max_position_embeddings=100, rope_parameters=rope, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "source")
    save_tokenizer(tmp_path / "words")
    source = [f"--checkpoint.initial_load_path={tmp_path / 'source'}", "--checkpoint.initial_load_in_hf"]
    rhea("train", *source, *EXPORTING, f"--model.hf_assets_path={tmp_path / 'words'}", *overrides)
    exported = AutoConfig.from_pretrained(tmp_path / "run/hf")
    assert exported.max_position_embeddings == length
    assert exported.rope_parameters["original_max_position_embeddings"] == 32

    (tmp_path / "plain.txt").write_text(TEXT)
    text = [*source, *ONE_STEP, f"--model.hf_assets_path={tmp_path / 'words'}", f"--job.dump_folder={tmp_path / 'new'}"]
    text += [f"--training.dataset_path={tmp_path / 'plain.txt'}"]
    if not overrides:
        assert "prepare_data.py" in rhea("train", *text, status=2)
        assert "prepare_data.py" not in rhea("train", *text, "--training.dataset_format=text")


def test_prepared_tokens_are_held_against_the_models_tokenizer(rhea, tmp_path):
    save_tokenizer(tmp_path / "words", eos_token="<end>")
    save_tokenizer(tmp_path / "others", "a wholly unlike sentence about 33 quick brown foxes", eos_token="<end>")
    own, other = prepare(tmp_path / "words", tmp_path / "own"), prepare(tmp_path / "others", tmp_path / "other")
    padded = prepare(tmp_path / "words", tmp_path / "padded", "--end-token=<pad>")
    record = json.loads((tmp_path / "own/.tokenizer.json").read_text())
    assert (record["tokenizer"], record["bos_token_id"], record["eos_token_id"]) == (str(tmp_path / "words"), None, 1)

    def train(data, *options, status=0):
        return rhea("train", *SMALL, *ONE_STEP, f"--training.dataset_path={data}", *options, status=status)

    words = f"--model.hf_assets_path={tmp_path / 'words'}"
    assert "arning" not in train(own, words, "--training.document_separator=1")
    assert "in the model's tokenizer" in train(other, words, status=2)
    validation = ["--validation.enable", f"--validation.dataset_path={other}"]
    assert "id 289" in train(own, *validation, status=2)
    assert "ends its documents with id 0, but the model stops at id 1" in train(padded, words, status=2)
    assert "training.document_separator is 7" in train(own, "--training.document_separator=7", status=2)
    assert "read byte by byte" in train(tmp_path / "own.txt", words, status=2)
