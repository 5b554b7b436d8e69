"""Imports and exports, against the transformers library."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import IDS, ROOT, edit_config, load
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SIZES = {
    "vocab_size": 259,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "mlp_only_layers": [1]}
FAMILIES = {
    "llama": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500000.0, **LLAMA_3}},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"head_dim": 16, "norm_topk_prob": True, **EXPERTS},
}
BRIEFLY = ["--training.dataset=random", "--training.seq_len=64", "--training.steps=2", "--checkpoint.enable"]


def save_random_model(folder, family, **changes):
    """Its weights are so large that no mistake stays small."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **{**SIZES, **FAMILIES[family], **changes}))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, mean=float(weight.dim() == 1), std=0.25)
    model.save_pretrained(folder, max_shard_size="100KB" if family == "qwen3_moe" else "1GB")
    return [f"--checkpoint.initial_load_path={folder}", "--checkpoint.initial_load_in_hf"]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_when_imported_and_when_exported_from_a_mesh(rhea, assert_same_logits, tmp_path, family):
    source = save_random_model(tmp_path / "source", family)
    (tmp_path / "source/tokenizer.json").write_text("{}")
    assert_same_logits(tmp_path / "source", *source)

    mesh = ["--parallelism.tensor_parallel_degree=2", "--parallelism.expert_parallel_degree=2"]
    rhea("train", *source, *BRIEFLY, *mesh, "--checkpoint.last_save_in_hf", "--optimizer.lr=1e-3", ranks=4)
    assert_same_logits(tmp_path / "run/hf")
    before, after = load(tmp_path / "source").state_dict(), load(tmp_path / "run/hf").state_dict()
    assert all(0 < (after[name] - before[name]).abs().max() < 3e-3 for name in before), "two steps of at most lr"
    assert (tmp_path / "run/hf/tokenizer.json").read_text() == "{}"


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_a_pipeline_imports_and_exports(rhea, assert_same_logits, tmp_path, family):
    source = save_random_model(tmp_path / "source", family)
    pipeline = ["--parallelism.pipeline_parallel_degree=3", "--checkpoint.last_save_in_hf", "--optimizer.lr=1e-3"]
    rhea("train", *source, *BRIEFLY, *pipeline, ranks=3)
    assert_same_logits(tmp_path / "run/hf")
    before, after = load(tmp_path / "source").state_dict(), load(tmp_path / "run/hf").state_dict()
    assert all(0 < (after[name] - before[name]).abs().max() < 3e-3 for name in before), "two steps of at most lr"


def test_an_import_keeps_its_family_and_scales_from_its_own_length(rhea, assert_same_logits, tmp_path):
    source = save_random_model(tmp_path / "source", "qwen3", max_position_embeddings=16)
    assert "type qwen3, but model.name is gemma3" in rhea("plan", *source, "--model.name=gemma3", status=2)
    yarn = ["--model.name=qwen3", "--model.rope_scaling.rope_type=yarn", "--model.rope_scaling.factor=4"]
    shutil.copytree(tmp_path / "source", tmp_path / "scaled")
    edit_config(tmp_path / "scaled", rope_parameters={"rope_type": "yarn", "factor": 4.0, "rope_theta": 500000.0})
    assert_same_logits(tmp_path / "scaled", *source, *yarn)


def test_an_export_talks_and_stops_as_its_data_does_in_padded_batches(rhea, tmp_path):
    words = ["<eos>", "<end>", "user", "assistant", "spider", "ant", "big", "eight", "six"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="big"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(words[:2])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    turns = "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    (tmp_path / "a.jinja").write_text(turns + "{{ 'assistant' if add_generation_prompt }}")
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in [("spider", "eight"), ("big big ant", "six")]
    ]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats * 8))
    preparing = [
        tmp_path / "a.jsonl",
        "--tokenizer",
        tmp_path / "tokenizer.json",
        "--chat-template",
        tmp_path / "a.jinja",
    ]
    subprocess.run(
        [sys.executable, ROOT / "scripts/prepare_data.py", *preparing, "--output", tmp_path / "data"], check=True
    )
    model = [
        "--model.name=mixtral",
        "--model.dim=32",
        "--model.n_layers=1",
        "--model.n_heads=2",
        "--model.n_kv_heads=2",
    ]
    model += ["--model.ffn_dim=16", "--model.vocab_size=9", "--model.balance_loss_coeff=0.01"]
    training = [f"--training.dataset_path={tmp_path / 'data/train'}", "--training.seq_len=16", "--training.steps=60"]
    rhea("train", *model, *training, "--optimizer.lr=0.01", "--lr_scheduler.warmup_steps=2")
    rhea("export")

    exported = AutoTokenizer.from_pretrained(tmp_path / "run/hf")
    prompts = exported.apply_chat_template(
        [chat[:1] for chat in chats], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    answers = load(tmp_path / "run/hf").generate(**prompts, max_new_tokens=9)[:, prompts["input_ids"].shape[1] :]
    assert answers.tolist() == [[words.index("eight"), 1], [words.index("six"), 1]]
    again = [f"--checkpoint.initial_load_path={tmp_path / 'run/hf'}", "--checkpoint.initial_load_in_hf"]
    assert "balance_loss_coeff: 0.01" in rhea("train", *again, *training, "--training.steps=1", "--job.print_config")


def test_a_model_trained_from_scratch_exports_in_parts_and_for_old_readers(rhea, assert_same_logits, tmp_path):
    rhea("train", *BRIEFLY, "--model.vocab_size=259", "--model.n_layers=1", "--model.rope_scaling.factor=4", ranks=2)
    out = tmp_path / "out"
    rhea("export", f"--output={out}/", "--max_file_bytes=1000000")
    index = json.loads((out / "model.safetensors.index.json").read_text())
    tensors = [tensor for name in set(index["weight_map"].values()) for tensor in load_file(out / name).values()]
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors)
    assert_same_logits(out)
    config = json.loads((out / "config.json").read_text())
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"] == 500000
    assert config["rope_scaling"]["factor"] == 4
    assert "exists already" in rhea("export", f"--output={out}", status=2)

    for _ in range(2):
        rhea("export", "--checkpoint.export_dtype=bfloat16")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "run/hf").dtype == torch.bfloat16
    assert (tmp_path / "run/previous/1/hf/config.json").exists()


@pytest.mark.parametrize("scaling", [None, {"type": "llama3", **LLAMA_3}])
def test_the_old_rope_layout_loads(assert_same_logits, tmp_path, scaling):
    source = save_random_model(tmp_path / "source", "llama")
    edit_config(tmp_path / "source", rope_parameters="drop", head_dim="drop", rope_theta=500000, rope_scaling=scaling)
    assert_same_logits(tmp_path / "source", *source)


def test_greedy_sampling_matches_and_a_seed_repeats(rhea, tmp_path):
    source = save_random_model(tmp_path / "source", "qwen3", eos_token_id=None)
    expected = load(tmp_path / "source").generate(torch.tensor([IDS[:5]]), max_new_tokens=12, do_sample=False)[0, 5:]
    prompt = ["--ids=" + ",".join(map(str, IDS[:5])), "--max_new_tokens=12"]
    assert rhea("generate", *source, *prompt, "--temperature=0").strip() == ",".join(map(str, expected.tolist()))
    texts = [rhea("generate", *source, "--prompt={é} %s", f"--debug.seed={seed}") for seed in (1, 1, 2)]
    assert texts[0].startswith("{é} %s")
    assert texts[0] == texts[1] != texts[2]


def test_a_file_of_prompts_is_continued_as_each_is_alone(rhea, tmp_path):
    source = save_random_model(tmp_path / "source", "qwen3", eos_token_id=None)
    prompts, file = [IDS[:5], IDS[3:4], IDS[1:8]], tmp_path / "prompts.jsonl"
    model = load(tmp_path / "source")
    expected = [model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, -6:] for ids in prompts]
    command = ["generate", *source, f"--prompts={file}", "--max_new_tokens=6", "--temperature=0"]
    file.write_bytes(b"\xef\xbb\xbf" + "\r\n".join([*map(json.dumps, prompts), "", '"a"']).encode())
    *lists, text = map(json.loads, rhea(*command).rstrip("\n").split("\n"))
    assert lists == [ids.tolist() for ids in expected]
    assert isinstance(text, str)
    file.write_text('[1]\n{"prompt": "a"}\n')
    assert "prompts.jsonl:2" in rhea(*command, status=2)


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"rope_scaling": {"rope_type": "spiral", "factor": 2.0}}, "spiral"),
        ({"rope_scaling": {"rope_type": "longrope", "short_factor": [1, 2], "long_factor": [1, 3]}}, "6 pairs"),
        ({"model_type": "gpt2"}, "gpt2"),
        ({"attention_bias": True}, "lacks the tensor model.layers.0.self_attn.q_proj.bias"),
        ({"hidden_size": "drop"}, "hidden_size"),
        ({"num_hidden_layers": 4}, "lacks the tensor model.layers.3."),
        ({"num_hidden_layers": 2}, "holds the tensor model.layers.2."),
        ({"intermediate_size": 71}, "[71, 48]"),
        ({"vocab_size": 258}, "[258, 48]"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused(rhea, tmp_path, changes, word):
    source = save_random_model(tmp_path / "source", "llama")
    edit_config(tmp_path / "source", **changes)
    assert word in rhea("train", *source, *BRIEFLY, status=2)


def test_a_fine_tune_resumes_and_exports_when_its_source_has_gone(rhea, assert_same_logits, tmp_path):
    source = save_random_model(tmp_path / "source", "qwen3_moe")
    rhea("train", *source, *BRIEFLY)
    (tmp_path / "source").rename(tmp_path / "moved")
    assert "step 3/3" in rhea("train", *source, *BRIEFLY, "--training.steps=3")
    assert "without a tokenizer" in rhea("export")
    assert_same_logits(tmp_path / "run/hf")


def test_a_wordpiece_vocabulary_counts_as_a_tokenizer(rhea, tmp_path):
    source = save_random_model(tmp_path / "source", "llama")
    (tmp_path / "source/vocab.txt").write_text("a\nb\n")
    rhea("train", *source, *BRIEFLY, "--training.dataset=random")
    assert "without a tokenizer" not in rhea("export")
    assert (tmp_path / "run/hf/vocab.txt").exists()


def test_a_tied_head_may_be_stored_all_the_same(assert_same_logits, tmp_path):
    source = save_random_model(tmp_path / "source", "qwen2")
    tensors = load_file(tmp_path / "source/model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, tmp_path / "source/model.safetensors", {"format": "pt"})
    assert_same_logits(tmp_path / "source", *source)


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 3.0}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 32,
    "short_factor": [1.0, 1.1, 1.3, 1.5, 2.0, 2.5],
    "long_factor": [1.2, 2.0, 3.0, 4.0, 6.0, 8.0],
}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "swish"}),
        (
            "qwen3",
            {"attention_bias": True, "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}},
        ),
        ("qwen2", {"rope_parameters": YARN, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 3}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
        ("qwen3", {"rope_parameters": YARN | {"truncate": False, "beta_fast": 3, "mscale": 2, "mscale_all_dim": 0.5}}),
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 24}),
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 100}),
        ("llama", {"rope_parameters": LONG_ROPE, "max_position_embeddings": 256}),
        ("llama", {"rope_parameters": LONG_ROPE | {"original_max_position_embeddings": 64, "attention_factor": 1.3}}),
        ("llama", {"rope_parameters": {"rope_type": "proportional", "rope_theta": 1e4, "factor": 2.0}}),
    ],
)
def test_other_features_of_the_families_go_in_and_out(rhea, assert_same_logits, tmp_path, family, changes):
    source = save_random_model(tmp_path / "source", family, **changes)
    assert_same_logits(tmp_path / "source", *source, "--training.seq_len=64")
    sgd = ["--optimizer.name=lion", "--optimizer.lr=1e-3", "--optimizer.weight_decay=0", "--training.steps=1"]
    np.save(tmp_path / "ids.npy", np.array([*IDS, 5]))
    data = ["--training.dataset=files", f"--training.dataset_path={tmp_path / 'ids.npy'}"]
    rhea("train", *source, *BRIEFLY, *sgd, *data, "--lr_scheduler.warmup_steps=0", "--checkpoint.last_save_in_hf")
    assert_same_logits(tmp_path / "run/hf")

    # Lion's first step is against the sign of the gradient.
    before, after = load(tmp_path / "source").requires_grad_(), load(tmp_path / "run/hf").state_dict()
    torch.nn.functional.cross_entropy(before(torch.tensor([IDS])).logits[0], torch.tensor([*IDS[1:], 5])).backward()
    for name, weight in before.named_parameters():
        clear = weight.grad.abs() > 1e-5
        assert torch.equal((weight - after[name]).sign()[clear], weight.grad.sign()[clear]), name


def test_longer_validation_leaves_the_frequencies_of_training_alone(rhea, tmp_path):
    source = save_random_model(tmp_path / "source", "llama", rope_parameters=DYNAMIC, max_position_embeddings=24)
    exports = []
    for length in (64, 256):
        folder = tmp_path / str(length)
        changes = [f"--job.dump_folder={folder}", f"--validation.seq_len={length}", "--checkpoint.last_save_in_hf"]
        rhea("train", *source, *BRIEFLY, *changes)
        exports.append(load_file(folder / "hf/model.safetensors"))
    torch.testing.assert_close(*exports, rtol=0, atol=0)


@pytest.mark.parametrize(("family", "parts"), [("qwen2", 1), ("llama", 3)])
def test_pickled_weights_load(rhea, assert_same_logits, tmp_path, family, parts):
    folder = tmp_path / "source"
    source = save_random_model(folder, family)
    tensors = {name: tensor.bfloat16() for name, tensor in load(folder).state_dict().items()}
    (folder / "model.safetensors").unlink()
    files = ["pytorch_model.bin"] if parts == 1 else [f"pytorch_model-{i}.bin" for i in range(parts)]
    homes = {name: files[i % parts] for i, name in enumerate(tensors)}
    for file in files:
        torch.save({name: tensor for name, tensor in tensors.items() if homes[name] == file}, folder / file)
    if parts > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    assert_same_logits(folder, *source)

    still = ["--optimizer.lr=0", "--checkpoint.last_save_in_hf", "--parallelism.tensor_parallel_degree=2"]
    rhea("train", *source, *BRIEFLY, *still, ranks=2)
    torch.testing.assert_close(load(tmp_path / "run/hf").state_dict(), load(folder).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickled_state_dict_loads_with_its_views(assert_same_logits, tmp_path, zipped):
    folder = tmp_path / "source"
    source = save_random_model(folder, "qwen2")
    tensors = load(folder).state_dict(keep_vars=True)  # An OrderedDict of Parameters, two of which are one.
    for name, tensor in tensors.items():
        if "mlp" in name:
            tensors[name] = torch.cat([tensor.T, tensor.T]).detach()[tensor.shape[1] :].T
    (folder / "model.safetensors").unlink()
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_same_logits(folder, *source)


@pytest.mark.parametrize("zipped", [True, False])
def test_another_or_a_damaged_pickle_is_refused(rhea, tmp_path, zipped):
    folder = tmp_path / "source"
    source = save_random_model(folder, "llama")
    model = load(folder)
    (folder / "model.safetensors").unlink()
    file = folder / "pytorch_model.bin"
    for contents in (model, [1, 2], {"model": model.state_dict()}, model.state_dict()):
        torch.save(contents, file, _use_new_zipfile_serialization=zipped)
        if isinstance(contents, dict) and len(contents) > 1:
            file.write_bytes(file.read_bytes()[:-100])
        assert "pytorch_model.bin" in rhea("train", *source, *BRIEFLY, status=2)


def only_the_head(tensors):
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")


def no_prefix(tensors):
    tensors.update({name.removeprefix("model."): tensors.pop(name) for name in list(tensors)})


def another_head(tensors):
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)


@pytest.mark.parametrize("edit", [only_the_head, no_prefix, another_head])
def test_a_tied_model_loads_however_it_is_stored(assert_same_logits, tmp_path, edit):
    source = save_random_model(tmp_path / "source", "qwen2")
    tensors = load_file(tmp_path / "source/model.safetensors")
    edit(tensors)
    save_file(tensors, tmp_path / "source/model.safetensors", {"format": "pt"})
    assert_same_logits(tmp_path / "source", *source)


def test_stacked_experts_load(assert_same_logits, tmp_path):
    save_random_model(tmp_path / "source", "qwen3_moe")
    load(tmp_path / "source").save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "stacked/model.safetensors")
    stacked = [f"--checkpoint.initial_load_path={tmp_path / 'stacked'}", "--checkpoint.initial_load_in_hf"]
    assert_same_logits(tmp_path / "source", *stacked)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_vocabulary_grows_by_the_mean_of_its_rows_on_any_mesh(rhea, tmp_path, family):
    source = save_random_model(tmp_path / "source", family)
    grown = ["--model.vocab_size=400", "--optimizer.lr=0", "--checkpoint.last_save_in_hf"]
    rhea("train", *source, *BRIEFLY, *grown, "--parallelism.tensor_parallel_degree=2", ranks=4)
    before, after = load(tmp_path / "source").state_dict(), load(tmp_path / "run/hf").state_dict()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert torch.equal(after[name][:259], before[name])
        torch.testing.assert_close(after[name][259:], before[name].mean(0).expand(141, -1))


def test_an_imported_balance_loss_has_the_gradient_that_it_has_in_transformers(rhea, tmp_path):
    """transformers pools the loads of all layers and sequences, so the two agree exactly for one of each."""
    balance = {"router_aux_loss_coef": 3.0, "output_router_logits": True}
    source = save_random_model(tmp_path / "source", "qwen3_moe", num_hidden_layers=2, **balance)
    np.save(tmp_path / "ids.npy", np.array([*IDS, 5]))
    data = ["--training.dataset=files", f"--training.dataset_path={tmp_path / 'ids.npy'}"]
    rhea("train", *source, *BRIEFLY, *data, "--checkpoint.last_save_in_hf")
    model = load(tmp_path / "source").requires_grad_()
    output = model(torch.tensor([IDS]))
    (torch.nn.functional.cross_entropy(output.logits[0], torch.tensor([*IDS[1:], 5])) + 3 * output.aux_loss).backward()
    expected = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).item()
    first = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])
    assert first["grad_norm"] == pytest.approx(expected, rel=1e-4)
    exported = load(tmp_path / "run/hf")
    assert (exported.config.router_aux_loss_coef, exported.config.output_router_logits) == (3, False)
    assert exported.config.trained_with_router_aux_loss
    assert exported.generate(torch.tensor([IDS[:5]]), max_new_tokens=2).shape == (1, 7)


def test_a_model_without_a_counterpart_is_refused_before_training(rhea):
    output = rhea("train", *BRIEFLY, "--model.name=moe", "--checkpoint.last_save_in_hf", status=2)
    assert "model.num_shared_experts=0" in output


def test_a_published_model_keeps_its_loss_and_is_fine_tuned(rhea, tmp_path):
    try:
        patterns = ["*.json", "*.safetensors", "*.txt"]
        source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    text = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    ids = torch.tensor(AutoTokenizer.from_pretrained(source)(text).input_ids[:513])
    np.save(tmp_path / "ids.npy", ids.numpy())

    def their_loss(folder):
        logits = load(folder)(ids[:-1].view(4, 128)).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[1:]).item()

    options = """
        --checkpoint.initial_load_in_hf --checkpoint.enable --checkpoint.last_save_in_hf
        --training.seq_len=128 --training.local_batch_size=4 --training.steps=2 --optimizer.lr=1e-4
        --lr_scheduler.warmup_steps=0 --validation.enable --checkpoint.last_save_model_only"""
    data = [f"--{section}.dataset_path={tmp_path / 'ids.npy'}" for section in ("training", "validation")]
    rhea("train", f"--checkpoint.initial_load_path={source}", *options.split(), *data)
    first, last = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    original, exported = their_loss(source), their_loss(tmp_path / "run/hf")
    print(
        f"imported: {first['loss']:.6f} against {original:.6f}; exported: {last['val_loss']:.6f} against {exported:.6f}"
    )
    assert first["loss"] == pytest.approx(original, abs=1e-3)
    assert last["val_loss"] == pytest.approx(exported, abs=1e-3)
    assert exported < original - 0.2
    assert AutoTokenizer.from_pretrained(tmp_path / "run/hf")(text).input_ids[:513] == ids.tolist()
