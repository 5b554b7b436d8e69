"""Holds `model.name: transformers` to transformers itself, on a small random model of each model_type.

python tests/interop/any_family.py FOLDER [TYPE ...]    Under torchrun, the ranks share each model.
"""

import sys
import traceback
import warnings
from pathlib import Path

import filelock
import rhea
import torch
import torch.nn.functional as F
import transformers

VOCAB, LENGTH, BATCH, SEPARATOR = 96, 12, 4, 7
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 32,
    "sliding_window": 5,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "initializer_range": 0.1,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
"""Each type takes those that its config has."""

LATENT = {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
LATENT |= {"num_key_value_heads": 4, "head_dim": 8}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}
PLAIN = """apertus arcee bloom cohere ernie4_5 exaone4 falcon gemma glm glm4 glm4_moe gpt2 gpt_bigcode gpt_neox
granitemoe helium llama mistral mixtral nemotron olmo olmo2 olmoe persimmon phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe
seed_oss smollm3 stablelm starcoder2"""
TYPES = {kind: {} for kind in PLAIN.split()} | {
    "cohere2": WINDOWS,
    "deepseek_v3": LATENT,
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": WINDOWS,
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 16,
    },
    "gpt_oss": WINDOWS,
    "gptj": {"rotary_dim": 8},
    "granite": {"logits_scaling": 4.0, "residual_multiplier": 0.5},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": {"intermediate_size_mlp": 96, "attention_chunk_size": 5, "no_rope_layers": [1, 0]},
    "mamba2": {"num_heads": 8, "state_size": 8, "n_groups": 1, "chunk_size": 8},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention", "moe", "mlp"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 1,
        "chunk_size": 8,
        "moe_shared_expert_intermediate_size": 32,
    },
    "olmo3": WINDOWS,
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "qwen3_5_text": DELTA,
    "qwen3_next": DELTA,
}


def save_model(kind, folder, **changes):
    """Returns it too. Nothing in it is dropped out, and no weight is a constant that would hide a mistake."""
    usual = transformers.AutoConfig.for_model(kind)
    keys = usual.to_dict().keys() | usual.attribute_map.keys()
    sizes = {usual.attribute_map.get(key, key): value for key, value in SIZES.items() if key in keys}
    sizes |= {key: 0.0 for key, value in usual.to_dict().items() if "drop" in key and isinstance(value, float)}
    sizes |= TYPES.get(kind, {}) | changes
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.03)
    with filelock.FileLock(f"{folder}.lock"):  # The first rank to come saves it.
        if not folder.exists():
            model.save_pretrained(folder)
    return model


def sample(number, length):
    tokens = torch.randint(VOCAB, (length + 1,), generator=torch.Generator().manual_seed(number))
    tokens[3 + number % 5] = SEPARATOR
    return tokens[:-1], tokens[1:]


def trainer_of(source, folder, overrides=None):
    config = {
        "job": {"dump_folder": folder},
        "model": {"name": "transformers"},
        "checkpoint": {"initial_load_path": source, "initial_load_in_hf": True, "last_save_in_hf": True},
        "training": {"seq_len": LENGTH, "local_batch_size": 2, "global_batch_size": BATCH, "steps": 3}
        | {"mixed_precision_param": "float32"},
        "lr_scheduler": {"warmup_steps": 0},
        "metrics": {"log_freq": 1},
    }
    config["checkpoint"]["export_dtype"] = "float32"
    return rhea.Trainer(config, overrides, data=sample, quiet=True)


def assert_same_gradients(trainer, model, by_documents=False, tolerance=1e-3):
    """In the first step. With documents, transformers takes each alone."""
    loss = 0
    for tokens, labels in (sample(number, LENGTH) for number in range(BATCH)):
        ends = (tokens == SEPARATOR).nonzero().flatten() + 1 if by_documents else []
        logits = [model(part[None], use_cache=False).logits[0] for part in tokens.tensor_split(ends) if len(part)]
        loss += F.cross_entropy(torch.cat(logits), labels) / BATCH
    model.zero_grad()
    loss.backward()
    trainer.step()
    trainer.flush()
    torch.testing.assert_close(trainer.metrics["loss"], loss.item(), rtol=tolerance / 50, atol=0)
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    largest = max(gradient.norm() for gradient in gradients.values())
    for name, gradient in gradients.items():
        error = (trainer.gradient(name).cpu().view_as(gradient) - gradient).norm()
        assert error <= tolerance * (gradient.norm() + 1e-3 * largest), name


def check(kind, folder):
    """Returns whether the steps ran in a CUDA graph."""
    model = save_model(kind, folder / "source")
    with trainer_of(folder / "source", folder / "run") as trainer:
        assert_same_gradients(trainer, model)
        trainer.train()
        trained = {name: trainer.weight(name).cpu() for name in trainer.parameter_names}
        is_captured = trainer.is_captured
    exported, report = transformers.AutoModelForCausalLM.from_pretrained(folder / "run/hf", output_loading_info=True)
    assert not any(report.values()), report
    assert type(exported) is type(model) and trained.keys() == dict(model.named_parameters()).keys()
    for name, tensor in exported.state_dict().items():
        if name in trained or name in dict(model.named_buffers()):
            assert torch.equal(tensor, trained.get(name, model.state_dict()[name]).view_as(tensor)), name
    return is_captured


def main(folder, *kinds):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failed = []
    for kind in kinds or sorted(TYPES):
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                where = "in the graph" if check(kind, Path(folder, kind)) else "uncaptured"
            print(kind, "agrees,", where, *{f"\n  {warning.message}"[:300] for warning in caught}, flush=True)
        except Exception:
            print(kind, "FAILS", traceback.format_exc(limit=-2), flush=True)
            failed.append(kind)
    return len(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
