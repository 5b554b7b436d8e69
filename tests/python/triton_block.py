"""A block with a Triton kernel of its own."""

import torch
import triton
import triton.language as tl
from modules import Mlp


@triton.jit
def multiply_kernel(a, b, out, count, RUN: tl.constexpr):
    places = tl.program_id(0) * RUN + tl.arange(0, RUN)
    tl.store(out + places, tl.load(a + places, places < count) * tl.load(b + places, places < count), places < count)


def multiply(a, b):
    out = torch.empty_like(a)
    multiply_kernel[(triton.cdiv(a.numel(), 256),)](a, b.contiguous(), out, a.numel(), 256)
    return out


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return multiply(x, x)

    @staticmethod
    def backward(context, grad):
        return 2 * multiply(context.saved_tensors[0], grad)


class Squaring(Mlp):
    def forward(self, x):
        return x + self.down(Square.apply(self.up(x)))
