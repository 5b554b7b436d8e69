"""Each family's logits and gradients, against those of the transformers library."""

import json

import pytest
import torch
from helpers import IDS, LABELS, assert_close, edit_config, gradient_step, load
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

SIZES = {
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": None,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32, "rope_theta": 1000.0}
PLAIN = {"rope_type": "default", "rope_theta": 100.0}
LINEAR = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4}
MIXED = ["sliding_attention", "full_attention", "full_attention", "sliding_attention"]
LATENT = {"kv_lora_rank": 24, "q_lora_rank": 20, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10}
GROUPS = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
RECURRENT = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
}
SPARSE = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 12,
}
HYBRID = ["linear_attention", "full_attention", "linear_attention", "linear_attention"]
FAMILIES = {
    "qwen3_5_text": RECURRENT | {"head_dim": 16, "attention_bias": True, "rope_parameters": YARN},
    "qwen3_5_moe_text": RECURRENT | SPARSE | {"head_dim": 8, "partial_rotary_factor": 0.5, "layer_types": HYBRID},
    "qwen3_next": RECURRENT | SPARSE | {"head_dim": 16, "linear_conv_kernel_dim": 3},
    "olmo_hybrid": RECURRENT | {"layer_types": HYBRID, "eos_token_id": None},
    "qwen3": {"head_dim": 8, "hidden_act": "relu2"},
    "mistral": {"head_dim": 8, "sliding_window": 9},
    "ministral": {"head_dim": 8, "sliding_window": 9, "layer_types": MIXED},
    "mixtral": {"num_local_experts": 4, "sliding_window": 20},
    "gemma3_text": {
        "head_dim": 24,
        "sliding_window": 9,
        "layer_types": MIXED,
        "query_pre_attn_scalar": 40,
        "final_logit_softcapping": 3.0,
        "rope_parameters": {"full_attention": LINEAR, "sliding_attention": PLAIN},
    },
    "olmo2": {"attention_bias": True},
    "olmo3": {"sliding_window": 9, "rope_parameters": {"full_attention": YARN, "sliding_attention": PLAIN}},
    "smollm3": {"no_rope_layers": [1, 0, 1, 0], "use_sliding_window": True, "sliding_window": 9},
    "gpt_oss": {"head_dim": 16, "sliding_window": 9, "num_local_experts": 6, "num_experts_per_tok": 3},
    "deepseek_v3": {
        **LATENT,
        **GROUPS,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "rope_parameters": {**YARN, "mscale": 0.7, "mscale_all_dim": 1.3},
    },
}


def save_model(folder, family, **changes):
    """Its weights are so large that no mistake stays small, and gpt-oss's reach its clamps."""
    torch.manual_seed(0)
    settings = json.loads(json.dumps({**SIZES, **FAMILIES[family], **changes}))
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    for name, weight in model.state_dict().items():
        is_clamped = family == "gpt_oss" and "gate_up" in name
        weight.normal_(mean=float("norm" in name), std=0.6 if is_clamped else 0.15)
    model.save_pretrained(folder)
    return [f"--checkpoint.initial_load_path={folder}", "--checkpoint.initial_load_in_hf"]


def edit_weights(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "qwen3_next"])
def test_logits_and_gradients_match_imported_and_exported(rhea, assert_same_logits, tmp_path, family):
    source = save_model(tmp_path / "source", family)
    assert_same_logits(tmp_path / "source", *source)
    model = load(tmp_path / "source").requires_grad_()
    torch.nn.functional.cross_entropy(model(torch.tensor([IDS])).logits[0], LABELS).backward()

    mesh = ["--parallelism.tensor_parallel_degree=2", "--parallelism.expert_parallel_degree=2"]
    rhea("train", *source, *gradient_step(tmp_path), *mesh, "--checkpoint.last_save_in_hf", ranks=2)
    exported = load(tmp_path / "run/hf")
    after = exported.state_dict()
    assert exported.config.model_type == family
    assert_close({name: w.detach() - after[name] for name, w in model.named_parameters()}, model.named_parameters())
    assert all(torch.equal(after[name], buffer) for name, buffer in model.named_buffers() if name in after)
    assert_same_logits(tmp_path / "run/hf")


def test_qwen3_next_is_imported_on_a_mesh_and_exported_as_qwen3_5(rhea, assert_same_logits, tmp_path):
    source = save_model(tmp_path / "source", "qwen3_next")
    assert_same_logits(tmp_path / "source", *source)
    still = ["--optimizer.lr=0", "--parallelism.tensor_parallel_degree=2", "--checkpoint.last_save_in_hf"]
    rhea("train", *source, *gradient_step(tmp_path), *still, ranks=2)
    before, after = (load(tmp_path / folder) for folder in ("source", "run/hf"))
    assert after.config.model_type == "qwen3_5_moe_text"
    torch.testing.assert_close(*(model(torch.tensor([IDS])).logits for model in (after, before)))


def test_an_adapter_of_a_matrix_that_the_base_has_joined_is_not_exported_for_peft(rhea, tmp_path):
    source = save_model(tmp_path / "source", "qwen3_next")
    rhea("train", *source, *gradient_step(tmp_path), "--lora.rank=2", "--lora.pattern=delta_net.wz")
    report = rhea("export", "--adapter", f"--output={tmp_path / 'adapter'}", status=2)
    assert "wz.weight is not the whole weight" in report


def test_qwen3_5_with_images_gives_its_text_model(assert_same_logits, tmp_path):
    save_model(tmp_path / "text", "qwen3_5_text", tie_word_embeddings=True)
    text = json.loads((tmp_path / "text/config.json").read_text()) | {"tie_word_embeddings": False}
    eyes = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=eyes, tie_word_embeddings=True)
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(load(tmp_path / "text").model.state_dict())
    model.save_pretrained(tmp_path / "source")
    edit_weights(tmp_path / "source", lambda w: w | {"mtp.layers.0.self_attn.q_proj.weight": torch.ones(3)})
    source = [f"--checkpoint.initial_load_path={tmp_path / 'source'}", "--checkpoint.initial_load_in_hf"]
    assert_same_logits(tmp_path / "text", *source)


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5", "mistral", "mixtral", "gemma3", "olmo2", "olmo3", "olmo_hybrid", "smollm3", "gpt_oss"]
)
def test_a_debugmodel_exports(rhea, assert_same_logits, tmp_path, name):
    model = [f"--model.name={name}", "--model.vocab_size=259", "--model.dim=64", "--model.ffn_dim=32"]
    rhea("train", *model, *gradient_step(tmp_path), "--checkpoint.last_save_in_hf")
    assert_same_logits(tmp_path / "run/hf")


@pytest.mark.parametrize(
    ("family", "changes", "edits"),
    [
        ("qwen3_next", {"mlp_only_layers": [0], "norm_topk_prob": False}, {"layer_types": "drop"}),
        ("qwen3_5_text", {}, {"rope_parameters": "drop", "partial_rotary_factor": "drop", "layer_types": "drop"}),
        ("olmo_hybrid", {"linear_allow_neg_eigval": False}, {"rope_parameters": {"rope_theta": None}}),
        ("mistral", {}, {"sliding_window": None}),
        ("mistral", {}, {"layer_types": MIXED}),
        ("smollm3", {}, {"no_rope_layers": "drop", "layer_types": "drop", "no_rope_layer_interval": 3}),
        ("smollm3", {}, {"partial_rotary_factor": 0.5}),
        ("gpt_oss", {}, {"rope_parameters": "drop", "layer_types": "drop"}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "n_group": 1, "topk_group": 1}, {}),
        ("olmo3", {}, {"rope_parameters": "drop", "rope_theta": 300.0, "rope_scaling": {**YARN, "truncate": False}}),
        (
            "gemma3_text",
            {},
            {"rope_parameters": "drop", "layer_types": "drop", "sliding_window_pattern": 3, "rope_local_base_freq": 50}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
    ],
)
def test_other_layouts_of_the_config_load(assert_same_logits, tmp_path, family, changes, edits):
    source = save_model(tmp_path / "source", family, **changes)
    edit_config(tmp_path / "source", **edits)
    assert_same_logits(tmp_path / "source", *source)


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "qwen3_5_moe_text"])
def test_fused_experts_load(assert_same_logits, tmp_path, family):
    source = save_model(tmp_path / "source", family)
    fused = load(tmp_path / "source").state_dict()
    assert any(name.endswith("experts.gate_up_proj") for name in fused)
    edit_weights(tmp_path / "source", lambda _: {name: tensor.clone() for name, tensor in fused.items()})
    assert_same_logits(tmp_path / "source", *source)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma_with_images_gives_its_text_model(assert_same_logits, tmp_path, prefix):
    save_model(tmp_path / "text", "gemma3_text")
    source = save_model(tmp_path / "source", "gemma3_text")
    text = json.loads((tmp_path / "text/config.json").read_text())
    (tmp_path / "source/config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    images = {"vision_tower.head.weight": torch.ones(3), "model.multi_modal_projector.weight": torch.ones(3)}
    edit_weights(tmp_path / "source", lambda w: {name.replace("model.", prefix): t for name, t in w.items()} | images)
    assert_same_logits(tmp_path / "text", *source)


def test_gemma_with_images_keeps_its_default_length_and_ids_in_an_export(rhea, tmp_path):
    source = save_model(tmp_path / "source", "gemma3_text")
    edit_config(tmp_path / "source", max_position_embeddings="drop", bos_token_id="drop")
    text = json.loads((tmp_path / "source/config.json").read_text())
    whole = {"model_type": "gemma3", "text_config": text, "eos_token_id": [1, 106]}
    (tmp_path / "source/config.json").write_text(json.dumps(whole))
    expected = AutoConfig.from_pretrained(tmp_path / "source").text_config
    rhea("train", *source, *gradient_step(tmp_path), "--checkpoint.last_save_in_hf")
    exported = AutoConfig.from_pretrained(tmp_path / "run/hf")
    assert exported.max_position_embeddings == expected.max_position_embeddings
    assert (exported.bos_token_id, exported.eos_token_id) == (expected.bos_token_id, [1, 106])


def test_qwens_dropout_is_left_out_only_on_request(rhea, tmp_path):
    command = ["train", *save_model(tmp_path / "source", "qwen3", attention_dropout=0.1), *gradient_step(tmp_path)]
    assert "allow_changes" in rhea(*command, status=2)
    rhea(*command, "--checkpoint.allow_changes=attention_dropout")


def test_mxfp4_experts_are_widened(assert_same_logits, tmp_path):
    source = save_model(tmp_path / "source", "gpt_oss")
    save_model(tmp_path / "wide", "gpt_oss")
    packed, wide = load_file(tmp_path / "source/model.safetensors"), {}
    for name in [name for name in packed if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = packed[name + "_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = packed[name + "_scales"] = torch.randint(120, 125, blocks.shape[:3], dtype=torch.uint8)
        wide[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    edit_weights(tmp_path / "source", lambda _: packed)
    edit_weights(tmp_path / "wide", lambda weights: weights | wide)
    edit_config(tmp_path / "source", quantization_config={"quant_method": "mxfp4"})
    assert_same_logits(tmp_path / "wide", *source)


def test_fp8_tiles_are_widened_on_a_mesh(rhea, tmp_path):
    source = save_model(tmp_path / "source", "deepseek_v3")
    wide = load_file(tmp_path / "source/model.safetensors")
    narrow = dict(wide)
    for name, weight in wide.items():
        if "_proj" in name:
            scales = narrow[name + "_scale_inv"] = torch.rand(-(-len(weight) // 12), -(-weight.shape[1] // 24))
            narrow[name] = weight.to(torch.float8_e4m3fn)
            wide[name] = narrow[name].float() * scales.kron(torch.ones(12, 24))[: len(weight), : weight.shape[1]]
    edit_weights(tmp_path / "source", lambda _: narrow)
    edit_config(tmp_path / "source", quantization_config={"quant_method": "fp8", "weight_block_size": [12, 24]})
    still = ["--optimizer.lr=0", "--checkpoint.last_save_in_hf", "--parallelism.tensor_parallel_degree=2"]
    rhea("train", *source, *gradient_step(tmp_path), *still, ranks=4)
    torch.testing.assert_close(load_file(tmp_path / "run/hf/model.safetensors"), wide, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("mixtral", "router_jitter_noise", 0.1),
        ("mistral", "attention_dropout", 0.1),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "hidden_activation", "mish"),
        ("olmo3", "layer_types", ["linear_attention"] * 4),
        ("olmo3", "layer_types", ["full_attention"]),
        ("olmo3", "rope_parameters", YARN),
        ("olmo2", "clip_qkv", 8.0),
        ("gpt_oss", "partial_rotary_factor", 0.5),
        ("gpt_oss", "swiglu_limit", 9),
        ("gpt_oss", "swiglu_alpha", 1.0),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "quantization_config", {"quant_method": "awq"}),
    ],
)
def test_an_unsupported_field_is_refused_by_name(rhea, tmp_path, family, key, value):
    source = save_model(tmp_path / "source", family)
    edit_config(tmp_path / "source", **{key: value})
    assert key in rhea("train", *source, *gradient_step(tmp_path), status=2)
