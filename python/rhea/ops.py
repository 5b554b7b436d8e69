"""rhea's kernels as differentiable functions of torch tensors. They work in any PyTorch program, compiled or not."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from rhea.native import InputError, native
from rhea.running import call_native, running


def documents() -> Tensor | None:
    """Under a Trainer whose data has documents: [batch, length] ids, which rise from each document to the next."""
    running.has_asked = True
    return running.sequences and running.sequences.documents


def positions(x: Tensor) -> Tensor:
    """For any x of [batch, length, ...]: each token's place in its document, as int64 [batch, length]."""
    sequences = running.sequences
    if sequences is None or (sequences.is_whole and sequences.documents is None):
        return torch.arange(x.shape[1], device=x.device).expand(x.shape[0], -1)
    return sequences.positions


def _in_own_dtypes(x: Tensor) -> torch.autocast:
    """Where a kernel is made of ATen's ops, a caller's autocast must not round its fp32 sums."""
    return torch.autocast(x.device.type, enabled=False)


def _problem(
    heads: list[Tensor], ids: Tensor | None, causal: bool, window: int | None, scale: float, softcap: float | None
) -> list[Any]:
    ids = None if ids is None else ids.contiguous()
    bounds = [None if ids is None else torch.searchsorted(ids, ids, out_int32=True, right=end) for end in (False, True)]
    return [*heads, scale, causal, 0, window, softcap, *bounds, None]


@torch.library.custom_op("rhea::attend", mutates_args=())
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ids: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    with _in_own_dtypes(q):
        out, log_sum_exp, *_ = torch.ops.rhea.attention(
            *_problem([q, k, v], ids, causal, window, scale, softcap), False
        )
    return out.contiguous(), log_sum_exp


@_attend.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *settings: object) -> tuple[Tensor, Tensor]:
    batch, length, heads, _ = q.shape
    return q.new_empty(batch, length, heads, v.shape[3]), q.new_empty(batch, heads, length, dtype=torch.float32)


@torch.library.custom_op("rhea::attend_backward", mutates_args=())
def _attend_backward(
    heads: list[Tensor],
    results: list[Tensor],
    grad: Tensor,
    grad_log_sum_exp: Tensor | None,
    ids: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float,
    softcap: float | None,
) -> list[Tensor]:
    problem = _problem(heads, ids, causal, window, scale, softcap)
    with _in_own_dtypes(grad):
        return [x.contiguous() for x in torch.ops.rhea.attention_backward(*problem, *results, grad, grad_log_sum_exp)]


@_attend_backward.register_fake
def _(heads: list[Tensor], *others: object) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in heads]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.settings = inputs[4:]
    ctx.set_materialize_grads(False)  # A gradient of the log-sum-exp costs some kernels a second pass.


def _derivative(ctx: Any, grad: Tensor | None, grad_log_sum_exp: Tensor | None) -> tuple[Tensor | None, ...]:
    *heads, ids, out, log_sum_exp = ctx.saved_tensors
    grad = torch.zeros_like(out) if grad is None else grad
    return *_attend_backward(heads, [out, log_sum_exp], grad, grad_log_sum_exp, ids, *ctx.settings), *[None] * 5


_attend.register_autograd(_derivative, setup_context=_keep)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    documents: Tensor | None = None,
) -> Tensor:
    """softmax(q kᵀ · scale) v within each document, on v's dtype. All are [batch, length, heads, size].

    Consecutive query heads share a key/value head. `documents` are [batch, length] ids that never fall along a
    sequence; under a Trainer they are by default those of its data. The other arguments are those of AttentionSpec.
    """
    if any(x.dim() != 4 or x.shape[:2] != q.shape[:2] for x in (q, k, v)):
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v))
        raise InputError(f"attention takes q, k and v of [batch, length, heads, size], but got {shapes}")
    sequences = running.sequences
    ids = sequences.documents if documents is None and sequences is not None else documents
    if ids is not None and ids.shape != q.shape[:2]:
        raise InputError(f"attention got q of {list(q.shape)}, but the documents are {list(ids.shape)}")
    q, k = q.to(v.dtype), k.to(v.dtype)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    if sequences is not None and documents is None:
        running.has_asked = True
        heads = [q, k, v] if sinks is None else [q, k, v, sinks]
        return call_native(sequences.attention, v.shape[3], v.dtype, heads, causal, window, scale, softcap)
    if sequences is not None and not sequences.is_whole:
        raise InputError("attention with documents= of its own needs whole sequences, and so no context parallelism")
    out, log_sum_exp = _attend(q, k, v, ids, causal, window, scale, softcap)
    if sinks is None:
        return out
    # A sink takes its share of the softmax, and leaves the keys sum / (sum + exp(sink)).
    return (out * torch.sigmoid(log_sum_exp - sinks[:, None]).mT[..., None]).to(out.dtype)


def _starts(x: Tensor, ids: Tensor | None, layer: str) -> Tensor | None:
    """For a recurrent layer's x of [batch, length, ...]: where each token's document starts."""
    sequences = running.sequences
    if sequences is not None and not sequences.is_whole:
        raise InputError(f"{layer} needs whole sequences, so neither context parallelism nor a sampling cache")
    ids = documents() if ids is None else ids
    if ids is None:
        return None
    if ids.shape != x.shape[:2]:
        raise InputError(f"{layer} got {list(x.shape)}, but the documents are {list(ids.shape)}")
    ids = ids.contiguous()
    return torch.searchsorted(ids, ids, out_int32=True).contiguous()


@torch.library.custom_op("rhea::recur", mutates_args=())
def _recur(inputs: list[Tensor], starts: Tensor | None, normalize: bool) -> tuple[Tensor, Tensor]:
    """The second result is what the kernels keep for the backward pass."""
    with _in_own_dtypes(inputs[0]):
        out, kept = torch.ops.rhea.gated_delta_rule(*inputs, starts, normalize)
    return out, kept


@_recur.register_fake
def _(inputs: list[Tensor], starts: Tensor | None, normalize: bool) -> tuple[Tensor, Tensor]:
    with _disable_current_modes():
        shapes = [torch.empty([int(size) for size in x.shape], dtype=x.dtype, device="meta") for x in inputs]
        kept = len(torch.ops.rhea.gated_delta_rule(*shapes, None, normalize)[1])
    v = inputs[2]
    return v.new_empty(v.shape), v.new_empty(0 if v.device.type == "cpu" else kept, dtype=torch.uint8)


@torch.library.custom_op("rhea::recur_backward", mutates_args=())
def _recur_backward(
    inputs: list[Tensor], starts: Tensor | None, normalize: bool, kept: Tensor, grad: Tensor
) -> list[Tensor]:
    """The first result has the gradients of q, k and v side by side."""
    with _in_own_dtypes(grad):
        return list(torch.ops.rhea.gated_delta_rule_backward(*inputs, starts, normalize, kept, grad))


@_recur_backward.register_fake
def _(inputs: list[Tensor], *others: object) -> list[Tensor]:
    q, _, v, g, _ = inputs
    return [
        v.new_empty(*v.shape[:2], 2 * q.shape[2] * q.shape[3] + v.shape[2] * v.shape[3]),
        g.new_empty(g.shape),
        g.new_empty(g.shape),
    ]


def _keep_for_rule(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[0], inputs[1], output[1])
    ctx.normalize = inputs[2]
    ctx.set_materialize_grads(False)


def _rule_derivative(ctx: Any, grad: Tensor, _: None) -> tuple[list[Tensor], None, None]:
    *inputs, starts, kept = ctx.saved_tensors
    qkv, *gates = _recur_backward(inputs, starts, ctx.normalize, kept, grad)
    parts = qkv.split([x.shape[2] * x.shape[3] for x in inputs[:3]], 2)
    return [part.view(x.shape) for part, x in zip(parts, inputs, strict=False)] + gates, None, None


_recur.register_autograd(_rule_derivative, setup_context=_keep_for_rule)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    normalize: bool = True,
    documents: Tensor | None = None,
) -> Tensor:
    """S ← exp(g) S; S ← S + beta k (v - Sᵀk)ᵀ; o = Sᵀq / √(key size), from S = 0 in each document, on v's dtype.

    q, k and v are [batch, length, heads, size], and consecutive value heads share a key head. g and beta are
    [batch, length, value heads]. `normalize` first gives q and k the length 1. `documents` is as in attention().
    """
    fits = q.dim() == v.dim() == 4 and k.shape == q.shape and g.shape == beta.shape == v.shape[:3]
    if not fits or q.shape[:2] != v.shape[:2] or 0 in q.shape[2:] or v.shape[2] % q.shape[2]:
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v, g, beta))
        raise InputError(
            "gated_delta_rule takes q and k of [batch, length, key heads, size], v with a multiple of those heads, "
            f"and g and beta of [batch, length, value heads], but got {shapes}"
        )
    inputs = [q.to(v.dtype), k.to(v.dtype), v, g.float(), beta.float()]
    return _recur(inputs, _starts(q, documents, "gated_delta_rule"), normalize)[0]


@torch.library.custom_op("rhea::convolve", mutates_args=())
def _convolve(x: Tensor, weight: Tensor, starts: Tensor | None) -> Tensor:
    return torch.ops.rhea.short_conv(x, weight.contiguous(), starts)


@_convolve.register_fake
def _(x: Tensor, *others: object) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("rhea::convolve_backward", mutates_args=())
def _convolve_backward(x: Tensor, weight: Tensor, starts: Tensor | None, grad: Tensor) -> tuple[Tensor, Tensor]:
    grad_x = x.new_empty(x.shape)
    return grad_x, torch.ops.rhea.short_conv_backward(grad_x, x, weight.contiguous(), starts, grad).to(weight.dtype)


@_convolve_backward.register_fake
def _(x: Tensor, weight: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape)


_convolve.register_autograd(
    lambda ctx, grad: (*_convolve_backward(*ctx.saved_tensors, grad), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def short_conv(x: Tensor, weight: Tensor, *, documents: Tensor | None = None) -> Tensor:
    """SiLU of a causal convolution within each document, for each channel by itself, on x's dtype.

    x is [batch, length, channels]. weight is [channels, taps], and its last tap meets the token itself.
    """
    if x.dim() != 3 or weight.dim() != 2 or weight.shape[0] != x.shape[2] or weight.shape[1] == 0:
        shapes = f"{list(x.shape)} and {list(weight.shape)}"
        raise InputError(f"short_conv takes [batch, length, channels] and [channels, taps], but got {shapes}")
    return _convolve(x, weight.to(x.dtype), _starts(x, documents, "short_conv"))


def _nonlinearity(name: str) -> Any:
    if name not in (known := native.Nonlinearity.__members__):
        raise InputError(f"there is no activation {name!r}. There are {', '.join(known)}.")
    return known[name]


@torch.library.custom_op("rhea::apply_experts", mutates_args=())
def _apply_experts(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str) -> Tensor:
    inputs = [tensor.contiguous() for tensor in (x, ids, weights, gate_up, down)]
    with _in_own_dtypes(x):
        return native.experts_forward(*inputs, _nonlinearity(activation))


@_apply_experts.register_fake
def _(x: Tensor, *others: object) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("rhea::apply_experts_backward", mutates_args=())
def _apply_experts_backward(grad: Tensor, inputs: list[Tensor], activation: str) -> list[Tensor]:
    with _in_own_dtypes(grad):
        return list(native.experts_backward(*(x.contiguous() for x in (grad, *inputs)), _nonlinearity(activation)))


@_apply_experts_backward.register_fake
def _(grad: Tensor, inputs: list[Tensor], activation: str) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs if x.is_floating_point()]


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-1])
    ctx.activation = inputs[-1]


def _experts_derivative(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_x, *others = _apply_experts_backward(grad, list(ctx.saved_tensors), ctx.activation)
    return grad_x, None, *others, None


_apply_experts.register_autograd(_experts_derivative, setup_context=_keep_inputs)


def experts(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, *, activation: str = "silu"
) -> Tensor:
    """Σ weights · down[e] (f(gate[e] x) · up[e] x) over each token's experts e, on the matrices' dtype.

    x is [..., dim]. ids and weights are [..., top_k]; a token's ids must differ, and -1 is no expert. gate_up is
    [experts, 2 * hidden, dim], with the gate's rows first, and down is [experts, dim, hidden].
    """
    count, dim, hidden = down.shape if down.dim() == 3 else (0, 0, 0)
    fits = gate_up.shape == (count, 2 * hidden, dim) and x.shape == (*ids.shape[:-1], dim)
    if not fits or weights.shape != ids.shape or ids.is_floating_point():
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (x, ids, weights, gate_up, down))
        raise InputError(
            "experts takes x of [..., dim], integer ids and weights of [..., top_k], gate_up of "
            f"[experts, 2 * hidden, dim] and down of [experts, dim, hidden], but got {shapes}"
        )
    rows = [tensor.reshape(-1, tensor.shape[-1]) for tensor in (x.to(down.dtype), ids.long(), weights.float())]
    return _apply_experts(*rows, gate_up.to(down.dtype), down, activation).view(x.shape)


class Experts(nn.Module):
    """Owns the matrices of experts(). Under a Trainer it runs as a built-in model's do, with FP8 and across ranks."""

    def __init__(self, count: int, dim: int, hidden: int, top_k: int, activation: str = "silu") -> None:
        super().__init__()
        _nonlinearity(activation)
        self.rhea_experts = (top_k, activation)
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * hidden, dim).normal_(std=0.02))
        self.down_proj = nn.Parameter(torch.empty(count, dim, hidden).normal_(std=0.02))

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return experts(x, ids, weights, self.gate_up_proj, self.down_proj, activation=self.rhea_experts[1])
