"""rhea's kernels as differentiable functions of torch tensors. They work in any PyTorch program, compiled or not."""

from typing import Any

import torch
from torch import Tensor

from rhea.native import InputError


class _Running:
    """The batch that a Trainer is taking through a module."""

    documents: Tensor | None = None
    """int32 [batch, length]: where each token's document starts."""
    has_asked = False


running = _Running()


def documents() -> Tensor | None:
    """Under a Trainer whose data has documents: [batch, length] ids, which rise from each document to the next."""
    running.has_asked = True
    return running.documents


def positions(x: Tensor) -> Tensor:
    """For any x of [batch, length, ...]: each token's place in its document, as int64 [batch, length]."""
    places = torch.arange(x.shape[1], device=x.device).expand(x.shape[0], -1)
    return places if running.documents is None else places - running.documents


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
    out, log_sum_exp, *_ = torch.ops.rhea.attention(*_problem([q, k, v], ids, causal, window, scale, softcap), False)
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
    if documents is None:
        running.has_asked, documents = True, running.documents
    if documents is not None and documents.shape != q.shape[:2]:
        raise InputError(f"attention got q of {list(q.shape)}, but the documents are {list(documents.shape)}")
    scale = q.shape[3] ** -0.5 if scale is None else scale
    out, log_sum_exp = _attend(q.to(v.dtype), k.to(v.dtype), v, documents, causal, window, scale, softcap)
    if sinks is None:
        return out
    # A sink takes its share of the softmax, and leaves the keys sum / (sum + exp(sink)).
    return (out * torch.sigmoid(log_sum_exp - sinks[:, None]).mT[..., None]).to(out.dtype)
