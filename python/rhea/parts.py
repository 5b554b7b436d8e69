"""Finds the parts of a torch.nn.Module that knows nothing of rhea: its blocks, its head, and each parameter's role."""

from collections.abc import Iterator, Sequence

from torch import nn

from rhea.native import InputError

NARROW = 16
"""A tensor with a shorter side is no matrix to an optimizer, such as a short convolution's [channels, 4]."""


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
    """By default the last Linear with an output for each row of an embedding, and of those one outside any list."""
    if name is not None:
        if not is_plain_linear(_named(module, name, "head")):
            raise InputError(f"head= must name an nn.Linear, and {name} is none")
        return name
    rows = {part.num_embeddings for part in module.modules() if isinstance(part, nn.Embedding)}
    names: list[str] = [
        name for name, part in module.named_modules() if is_plain_linear(part) and part.out_features in rows
    ]
    if not names:
        raise InputError(
            "rhea finds no nn.Linear with an output for each token id, which it needs to take the loss without the "
            "full logits. Name it with head=. A tied head is an nn.Linear whose weight is the embedding's."
        )
    return min(reversed(names), key=lambda name: any(part.isdigit() for part in name.split(".")))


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
