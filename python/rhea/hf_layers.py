"""rhea's attention, experts and recurrent kernels in transformers' models."""

import dataclasses
import sys
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations import moe
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from rhea import ops
from rhea.native import InputError
from rhea.parts import activation_of, ramp
from rhea.running import running

ATTENTION = "rhea"
"""Its name among transformers' implementations."""

TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


@dataclasses.dataclass(frozen=True)
class _Causal:
    """Stands for a causal mask, which is never made. With a chunk, a token sees only those of its own."""

    window: int | None
    chunk: int | None


def _within_documents(mask: Tensor) -> Tensor:
    """mask: bool [batch, 1, length, length]."""
    ids = ops.documents()
    return mask if ids is None else mask & (ids[:, None, :, None] == ids[:, None, None, :])


def _mask(*, config: Any, local_size: int | None = None, **settings: Any) -> Any:
    """transformers allows the causal skip only for masks that have no pattern of the model's own."""
    if settings.get("allow_is_causal_skip") and settings.get("attention_mask") is None:
        if local_size is None or local_size >= config.rhea_max_length:
            return _Causal(None, None)
        is_window = local_size == getattr(config, "sliding_window", None)
        return _Causal(local_size, None) if is_window else _Causal(None, local_size)
    settings |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return _within_documents(sdpa_mask(**settings))


def _dense(mask: _Causal, query: Tensor) -> Tensor | None:
    """None where causality alone will do."""
    if mask.window is None and mask.chunk is None and ops.documents() is None:
        return None
    places = ops.positions(query.transpose(1, 2))[:, None]
    distance = places[..., None] - places[..., None, :]
    chunks = places // (mask.chunk or places.shape[2])
    is_near = (distance >= 0) & (distance < (mask.window or places.shape[2]))
    return _within_documents(is_near & (chunks[..., None] == chunks[..., None, :]))


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    """The heads come as [batch, heads, length, size], and the result leaves as [batch, length, heads, size]."""
    for name, given in more.items():
        if isinstance(given, Tensor) and name not in ("position_ids", "position_bias"):
            raise NotImplementedError(f"its attention takes {name}")
    mask = attention_mask
    if not isinstance(mask, _Causal) or dropout > 0 or more.get("position_bias") is not None:
        if softcap is not None or s_aux is not None:
            raise NotImplementedError("its attention has a soft cap or sinks beside dropout or a mask of its own")
        if running.sequences is not None and not running.sequences.is_whole:
            raise InputError("attention with dropout or a mask of its own cannot run under context parallelism")
        if isinstance(mask, _Causal):
            mask, more = _dense(mask, query), more | {"is_causal": True}
        return sdpa_attention_forward(module, query, key, value, mask, dropout, scaling, **more)[0], None

    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    chunks = None
    if mask.chunk is not None:
        ops.documents()  # Each starts at the place 0, and so starts a chunk.
        chunks = (ops.positions(q) % mask.chunk == 0).cumsum(1)
    settings: dict[str, Any] = {"window": mask.window, "scale": scaling, "softcap": softcap, "sinks": s_aux}
    return ops.attention(q, k, v, documents=chunks, **settings), None


transformers.AttentionInterface.register(ATTENTION, _attend)
transformers.AttentionMaskInterface.register(ATTENTION, _mask)


def _takes_kernels() -> bool:
    return running.sequences is not None and not running.is_as_written


def plug_in_recurrence(part: nn.Module) -> None:
    """transformers has no interface for Gated DeltaNet's two kernels, so they are replaced in the model's own file.

    Outside rhea's passes, and for a form that rhea lacks, the replacements call what was there.
    """
    file = getattr(sys.modules.get(type(part).__module__), "__dict__", {})
    own_rule, own_convolution = file.get("torch_chunk_gated_delta_rule"), file.get("causal_conv1d_fn")
    if own_rule is None or own_convolution is None or own_rule.__module__ == __name__:
        return

    def rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **more: Any) -> Any:
        if not _takes_kernels() or more.get("initial_state") is not None or more.get("output_final_state"):
            return own_rule(q, k, v, g=g, beta=beta, **more)
        return ops.gated_delta_rule(q, k, v, g, beta, normalize=more.get("use_qk_l2norm_in_kernel", False)), None

    def convolve(
        x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **more: Any
    ) -> Tensor:
        """x: [batch, channels, length]."""
        if not _takes_kernels() or bias is not None or activation not in ("silu", "swish"):
            return own_convolution(x, weight, bias, activation=activation, **more)
        return ops.short_conv(x.mT, weight).mT

    file.update(torch_chunk_gated_delta_rule=rule, causal_conv1d_fn=convolve)


def declare_experts(part: nn.Module) -> None:
    """Marks transformers' usual experts, which have the form of ops.Experts. Others keep transformers' own kernels."""
    form = [getattr(part, key, None) for key in ("has_gate", "is_concatenated", "has_bias", "is_transposed")]
    if form != [True, True, False, False] or type(part)._apply_gate is not moe._default_apply_gate:
        return
    top_k = next((value for key in TOP_K_KEYS if isinstance(value := getattr(part.config, key, None), int)), None)
    if top_k and [name for name, _ in part.named_parameters()] == ["gate_up_proj", "down_proj"]:
        gate = ramp(256)
        if activation := activation_of(gate, torch.ones(()), part.act_fn(gate.clone())):
            part.rhea_experts = (top_k, activation)
