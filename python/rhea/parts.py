"""Finds the parts of a torch.nn.Module that knows nothing of rhea: its blocks, its head, and each parameter's role."""

import contextlib
import functools
import inspect
import statistics
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rhea.native import InputError

NARROW = 16
"""A tensor with a shorter side is no matrix to an optimizer, such as a short convolution's [channels, 4]."""

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu_squared": lambda x: F.relu(x).square(),
}


def joined(*names: str) -> str:
    return ".".join(name for name in names if name)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether it computes x Wᵀ + b from parameters of its own, and nothing else."""
    has_own = {"weight", "bias"} <= set(module._parameters)
    return has_own and type(module).forward is nn.Linear.forward and "forward" not in vars(module)


def _named(module: nn.Module, name: str, keyword: str) -> nn.Module:
    try:
        return module.get_submodule(name)
    except AttributeError:
        children = ", ".join(child for child, _ in module.named_children())
        raise InputError(f"{keyword}= names {name!r}, which the module lacks. It has {children}.") from None


def find_head(module: nn.Module, name: str | None) -> str:
    """By default the last Linear with an output for each row of an embedding. Inside a list, only the very last one."""
    if name is None:
        linears = {name: part for name, part in module.named_modules() if isinstance(part, nn.Linear)}
        outside = [name for name in linears if not any(word.isdigit() for word in name.split(".")[:-1])]
        sizes = {part.num_embeddings for part in module.modules() if isinstance(part, nn.Embedding)}
        fitting = [name for name in [*list(linears)[-1:], *outside] if linears[name].out_features in sizes]
        if not fitting:
            raise InputError(
                "rhea finds no nn.Linear with an output for each token id, which it needs to take the loss without "
                "the full logits. Name it with head=. A tied head is an nn.Linear whose weight is the embedding's."
            )
        name = fitting[-1]
    if not is_plain_linear(_named(module, name, "head")):
        raise InputError(f"the head {name} must be an nn.Linear with no forward() or parametrization of its own")
    return name


def _in_lists(module: nn.Module, path: str) -> Iterator[str]:
    """The members of the outermost lists that are more than one layer."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for name, child in module.named_children():
        is_called = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if is_list and is_called and any(child.children()):
            yield joined(path, name)
        else:
            yield from _in_lists(child, joined(path, name))


def find_blocks(module: nn.Module, lists: Sequence[str] | None, head: str) -> list[str]:
    if lists is None:
        names = list(_in_lists(module, ""))
        if isinstance(module, nn.Sequential) and any(isinstance(part, nn.Embedding) for part in module[0].modules()):
            names = [name for name in names if module.get_submodule(name) is not module[0]]  # It takes the tokens.
    else:
        names = [joined(path, name) for path in lists for name, _ in _named(module, path, "blocks").named_children()]
    blocks = {module.get_submodule(name): name for name in reversed(names) if not f"{head}.".startswith(f"{name}.")}
    return [name for block, name in reversed(blocks.items()) if any(True for _ in block.parameters())]


def role_of(owner: nn.Module, parameter: nn.Parameter) -> str:
    if isinstance(owner, nn.Embedding):
        return "embedding"
    is_convolution = isinstance(owner, nn.modules.conv._ConvNd)
    if parameter.dim() not in (2, 3) or min(parameter.shape[-2:]) < NARROW or is_convolution:
        return "vector"
    return "matrix" if parameter.dim() == 2 else "expert"


def ramp(*shape: int, device: torch.device | str = "cpu") -> Tensor:
    """Numbers from 2⁻⁶ to 2¹⁴, of alternating signs. What a function makes of them tells which one it is."""
    count = torch.Size(shape).numel()
    signs = 1 - 2 * (torch.arange(count, device=device) % 2)
    return (signs * torch.logspace(-6, 14, count, base=2, device=device)).view(shape)


def activation_of(gate: Tensor, up: Tensor, units: Tensor) -> str | None:
    """The f of rhea's for which units = f(gate) * up."""
    fitting = (name for name, f in ACTIVATIONS.items() if torch.allclose(units / up, f(gate), rtol=1e-5, atol=1e-6))
    return next(fitting, None) if units.shape == gate.shape else None


def as_gated_mlp(module: nn.Module) -> tuple[list[str], str] | None:
    """If the module computes down(f(gate(x)) * up(x)) and nothing else: the names of those three, and that of f."""
    linears = {name: part for name, part in module.named_children() if is_plain_linear(part) and part.bias is None}
    if len(linears) != 3 or len([*module.parameters(), *module.buffers()]) != 3:
        return None
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    has_hooks = any(getattr(part, kind) for part in module.modules() for kind in kinds)
    if has_hooks or len(inspect.signature(module.forward).parameters) != 1:
        return None
    was_training, answers = module.training, []
    for is_training in (True, False):
        # Whatever it raises on these stand-ins, it is no such MLP.
        with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]), torch.enable_grad():
            answers.append(_trace_mlp(module.train(is_training), linears))
    module.train(was_training)
    return answers[0] if len(answers) == 2 and answers[0] == answers[1] else None


def _trace_mlp(module: nn.Module, linears: dict[str, nn.Linear]) -> tuple[list[str], str] | None:
    """Runs it with Linears that give ramps, and looks at what each of them gets, in both directions."""
    rows = 1 + 256 // min(linear.out_features for linear in linears.values())
    calls: list[tuple[str, Tensor, Tensor]] = []

    def give_ramp(name: str, x: Tensor) -> Tensor:
        y = ramp(1, rows, linears[name].out_features)
        calls.append((name, x, (y.flip(1, 2) if calls else y).requires_grad_()))
        return calls[-1][2].clone()

    x = ramp(1, rows, statistics.mode(linear.in_features for linear in linears.values())).requires_grad_()
    versions = [linear.weight._version for linear in linears.values()]
    try:
        for name, linear in linears.items():
            linear.forward = functools.partial(give_ramp, name)
        result = module(x.clone())
    finally:
        for linear in linears.values():
            del linear.forward
    first, second, (down, units, output) = calls
    is_alone = len({first[0], second[0], down}) == 3 and output.shape == x.shape
    is_alone = is_alone and versions == [linear.weight._version for linear in linears.values()]
    if is_alone and all(is_same_function(y, z, z) for y, z in ((first[1], x), (second[1], x), (result, output))):
        for (gate, _, gates), (up, _, ups) in ((first, second), (second, first)):
            activation = activation_of(gates, ups, units)
            if activation and is_same_function(units, ACTIVATIONS[activation](gates) * ups, gates, ups):
                return [gate, up, down], activation
    return None


def is_same_function(y: Tensor, expected: Tensor, *leaves: Tensor, tolerance: float = 1e-5) -> bool:
    """In its values and in its derivatives, which detach() and its kin can change alone."""
    if y.shape != expected.shape or not y.requires_grad or not torch.allclose(y, expected, tolerance, 1e-6):
        return False
    both = [torch.autograd.grad(z.sum(), leaves, retain_graph=True, materialize_grads=True) for z in (y, expected)]
    return all((a - b).abs().max() <= tolerance * b.abs().max() for a, b in zip(*both, strict=True))
