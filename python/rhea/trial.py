"""Runs a module on a few tokens before its first pass, so that rhea never trains another model than the one written."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch

from rhea.native import InputError
from rhea.ops import running
from rhea.plugins import HOST_WAIT

if TYPE_CHECKING:
    from rhea.adoption import Adoption

MOST_TOKENS = 16


class Trial:
    def __init__(self, adoption: "Adoption", length: int) -> None:
        self.adoption, self.device, self.head = adoption, adoption.device, adoption.head_name
        self.is_exact = adoption.dtype == torch.float32
        places = torch.arange(2 * min(length, MOST_TOKENS), device=self.device).view(2, -1)
        self.tokens = places * 7919 % adoption.vocab_size

    @contextlib.contextmanager
    def leaving_no_trace(self, at_head: Callable[[torch.Tensor], torch.Tensor] | None = None) -> Iterator[None]:
        """So each run draws the same random numbers, and starts from the same buffers."""
        adoption = self.adoption
        buffers = [(buffer, buffer.clone()) for *_, buffer in adoption.saved]
        adoption.at_head, adoption.runs_own_linears = at_head or adoption.stop_at_head, at_head is not None
        try:
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                yield
        finally:
            adoption.at_head, adoption.runs_own_linears = adoption.stop_at_head, False
            for buffer, before in buffers:
                buffer.copy_(before)

    def hidden(self, tokens: torch.Tensor, documents: torch.Tensor | None = None) -> torch.Tensor:
        with self.leaving_no_trace():
            return self.adoption.forward(tokens, documents)[0]

    def check_logits(self) -> None:
        """Learns what the module does to its logits, and holds rhea's to the module's own."""
        adoption = self.adoption
        with _unwatched():
            adoption.logit_scale, cap = self.fit_logits(is_training=True)
            if (adoption.logit_scale, cap) != self.fit_logits(is_training=False):
                raise InputError(
                    f"the module treats the result of {self.head} otherwise in evaluation than in training"
                )
            adoption.head.set_cap(cap)
            with self.leaving_no_trace(adoption.own_head):
                own = adoption.run(self.tokens, None, is_training=False).float().reshape(self.tokens.numel(), -1)
            errors = (adoption.model.logits(self.hidden(self.tokens)) - own).norm(dim=1) / own.norm(dim=1)
            error = errors.nan_to_num().median().item()  # The median, since rounding may change a token's expert.
        if error > (1e-3 if self.is_exact else 0.1):
            raise InputError(
                f"rhea's logits differ from those of the module's own forward() by {error:.1%}. That must end in "
                f"{self.head}, whose result it may only scale and cap. See head=."
            )

    def fit_logits(self, is_training: bool) -> tuple[float, float]:
        """The head gives a ramp z, from which the module must make c * tanh(s * z / c), or s * z. Returns s and c."""
        ramps = []

        def give_ramp(hidden: torch.Tensor) -> torch.Tensor:
            count = hidden.shape[:-1].numel() * self.adoption.vocab_size
            signs = 1 - 2 * (torch.arange(count, device=self.device) % 2)
            ramps.append(signs * torch.logspace(-6, 14, count, base=2, device=self.device))
            return ramps[-1].view(*hidden.shape[:-1], -1).clone()

        with self.leaving_no_trace(give_ramp):
            given = self.adoption.run(self.tokens, None, is_training).float().flatten()
        if len(ramps) != 1:
            raise InputError(f"the module must call its head {self.head} once, not {len(ramps)} times. See head=.")
        ramp = ramps[0]
        slope, largest = (given[0] / ramp[0]).item(), given[-1].abs().item()
        cap = largest if largest < 0.9 * slope * ramp[-1].abs().item() else 0.0
        scale = (cap * torch.atanh(given[0] / cap) / ramp[0]).item() if cap else slope
        scale = 1.0 if abs(scale - 1) < 1e-5 else scale
        fitted = cap * torch.tanh(scale * ramp / cap) if cap else scale * ramp
        has_scaled_bias = scale != 1 and self.adoption.head.bias() is not None
        if given.shape != ramp.shape or not torch.allclose(given, fitted, rtol=0.02) or has_scaled_bias:
            raise InputError(
                f"the module does more to the result of {self.head} than rhea can without the full logits. It may "
                "cap them by c * tanh(z / c), and multiply them by a number if the head has no bias."
            )
        return scale, cap

    def check_documents(self) -> None:
        """Other tokens in a sequence's first document must change nothing in its second."""
        cut = self.tokens.shape[1] // 2
        is_second = (torch.arange(self.tokens.shape[1], device=self.device) >= cut).expand_as(self.tokens)
        others = torch.where(is_second, self.tokens, (self.tokens + 1) % self.adoption.vocab_size)
        running.has_asked = False
        with _unwatched():
            first, second = (
                self.hidden(x, is_second.int() * cut).float()[is_second.flatten()] for x in (self.tokens, others)
            )
            leak = ((first - second).norm(dim=1) / first.norm(dim=1)).nan_to_num().max().item()
        if not running.has_asked or leak > (1e-4 if self.is_exact else 0.02):
            raise InputError(
                "the data has documents, and the module's tokens see across their boundaries. Its attention should be "
                "rhea.ops.attention, and any other layer that mixes tokens must follow rhea.ops.documents()."
            )


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    """A trial waits for the device, and is no part of a step."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", HOST_WAIT)
        yield
