"""Times transformers' model, or nanochat, under torch.compile, and prints the result as JSON. families.py runs this.

The model and its loss are compiled together, and compute in bf16. Fused AdamW updates fp32 masters, after clipping.
"""

import argparse
from collections.abc import Callable
from typing import Any

import nanochat_peer
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torchtitan_peer import report_steps

Logits = Callable[[Tensor], Tensor]
GEMMA = {"hidden_size": 2560, "intermediate_size": 10_240, "sliding_window": 1024, "num_hidden_layers": 6}
DEEPSEEK = {
    "vocab_size": 102_400,
    "hidden_size": 2048,
    "intermediate_size": 10_944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 4,
    "first_k_dense_replace": 1,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "n_group": 1,
    "topk_group": 1,
    "q_lora_rank": None,
}
# The model's type, its sizes, and its attention. Only FlexAttention has windows and sinks without a dense mask.
MODELS: dict[str, tuple[str, dict[str, Any], str]] = {
    "gemma3-slice": ("gemma3_text", GEMMA, "flex_attention"),
    "gpt-oss-slice": ("gpt_oss", {"num_hidden_layers": 2, "num_local_experts": 32}, "flex_attention"),
    "deepseek-slice": ("deepseek_v3", DEEPSEEK, "sdpa"),
}


def causal_blocks(length: int, window: int) -> Any:
    return create_block_mask(lambda _b, _h, i, j: (i >= j) & (i - j < window), None, None, length, length)


def from_transformers(workload: str, length: int) -> tuple[Logits, list[Tensor], int]:
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, sizes, attention = MODELS[workload]
    config = AutoConfig.for_model(model_type, **sizes)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation=attention)
    masks = None  # Block masks are made once, so that the peer pays nothing for them.
    if attention == "flex_attention":
        windows = {"full_attention": length, "sliding_attention": config.sliding_window}
        masks = {kind: causal_blocks(length, window) for kind, window in windows.items()}
    return (
        lambda ids: model(ids, attention_mask=masks, use_cache=False).logits,
        [*model.parameters()],
        config.vocab_size,
    )


def nanochat(length: int) -> tuple[Logits, list[Tensor], int]:
    depth, head_size, vocab_size, window = 20, 128, 32_768, 513
    weights = {
        name: torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(len(shape) == 1, 0.02).requires_grad_()
        for name, shape in nanochat_peer.shapes(depth, head_size, vocab_size).items()
    }
    turns = nanochat_peer.turns_of(length, nanochat_peer.frequencies_of(head_size)).cuda()
    mask = causal_blocks(length, window)

    def logits_of(ids: Tensor) -> Tensor:
        return nanochat_peer.logits_of(weights, ids, depth, turns, lambda *qkv: flex_attention(*qkv, block_mask=mask))

    return logits_of, [*weights.values()], vocab_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=[*MODELS, "nanochat"])
    parser.add_argument("batch", type=int)
    parser.add_argument("length", type=int)
    args = parser.parse_args()

    is_nanochat = args.workload == "nanochat"
    logits_of, weights, vocab_size = (
        nanochat(args.length) if is_nanochat else from_transformers(args.workload, args.length)
    )
    masters = [weight.detach().float() for weight in weights]
    optimizer = torch.optim.AdamW(masters, lr=1e-5, fused=True)
    loss_of = torch.compile(
        lambda ids, labels: torch.nn.functional.cross_entropy(logits_of(ids).flatten(0, 1).float(), labels.flatten()),
        dynamic=False,
    )

    def step() -> None:
        rows = torch.randint(vocab_size, (args.batch, args.length + 1), device="cuda")
        loss_of(rows[:, :-1].contiguous(), rows[:, 1:].contiguous()).backward()
        with torch.no_grad():
            # The fused optimizer divides by grad_scale as it reads, so clipping takes no pass of its own.
            optimizer.grad_scale = torch.nn.utils.get_total_norm([w.grad for w in weights]).float().clamp_min(1)
            for weight, master in zip(weights, masters, strict=True):
                master.grad, weight.grad = weight.grad.float(), None
            optimizer.step()
            optimizer.zero_grad()
            torch._foreach_copy_(weights, masters)

    report_steps(step)


if __name__ == "__main__":
    main()
