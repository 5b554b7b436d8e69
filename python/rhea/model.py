"""How a torch.nn.Module gets a `model.name`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rhea.adoption import Adoption
from rhea.deferred_init import build_deferred
from rhea.native import InputError, native
from rhea.plugins import options_of
from rhea.stages import Staged
from rhea.weights import is_adopted

UNNAMED = "module"
"""The name of the model that a Trainer has been given."""
ANY_FAMILY = "transformers"

BlockNames = str | Sequence[str] | None


@dataclasses.dataclass
class Blueprint:
    build: Callable[[Mapping[str, object]], nn.Module]
    options: dict[str, object]
    blocks: BlockNames
    head: str | None

    def option_groups(self) -> Iterator[dict[str, object]]:
        """Each has the config's values before the next is asked for."""
        yield self.options

    def new_module(self) -> nn.Module:
        module = self.build(self.options)
        if not isinstance(module, nn.Module):
            raise InputError(f"the model's function must return an nn.Module, but gave {type(module).__name__}")
        if any(map(is_adopted, module.modules())):
            raise InputError("the model's function must build a new module each time that it is called")
        for part in module.modules():
            if hasattr(part, "_orig_mod") or part._compiled_call_impl:
                raise InputError("the module has been through torch.compile. Leave that out: rhea compiles its blocks.")
            if isinstance(part, nn.Embedding):
                part.sparse = False  # The gradient is the same.
        return module

    def build_for(
        self, settings: Mapping[str, Any], draws_always: bool = True
    ) -> tuple[nn.Module, Callable[[Tensor], Tensor] | None]:
        """Also returns the function from a parameter to its first values, unless those will be loaded.

        With `draws_always`, a random table that no checkpoint holds is the same then too.
        """
        device, is_rehearsal = settings["device"], settings["is_rehearsal"]
        draws = device.type != "meta" and not is_rehearsal and (settings["draws_weights"] or draws_always)
        module, recording = build_deferred(self.new_module, settings["seed"], draws)

        def any_values(x: Tensor) -> Tensor:  # The CPU would take minutes for a large model's own.
            return torch.randn(x.shape, device=device).mul_(0.02) if recording.content_of(x) else x

        return module, any_values if is_rehearsal else recording.values if draws and settings["draws_weights"] else None

    def adopt(self, model: Any) -> Adoption:
        module, first_values = self.build_for(model.settings())
        blocks = [self.blocks] if isinstance(self.blocks, str) else self.blocks
        return Adoption(model, module, blocks, self.head, first_values)


_blueprints: dict[str, Blueprint] = {}
native.register_model(ANY_FAMILY, True)


def register(name: str, blueprint: Blueprint) -> None:
    if name.lower() not in _blueprints:  # A notebook may define it again.
        native.register_model(name.lower(), False)
    _blueprints[name.lower()] = blueprint


def blueprint_of(name: str) -> Blueprint:
    """With options of its own, for one config to set."""
    if name not in _blueprints:
        from rhea.hf_model import AnyFamily  # Importing transformers takes seconds.

        return AnyFamily()
    return dataclasses.replace(_blueprints[name], options=dict(_blueprints[name].options))


class Model(Staged):
    """`class Mine(Model, name="mine")` makes a module `model.name: mine`. Its forward(tokens) gives the logits.
    For a pipeline, it has before_blocks(), self.blocks and after_blocks() in place of that, as Staged says.

    Its annotated attributes of type bool, int, float or str are its options, and have the config's values when
    __init__() runs. The class keywords `blocks` and `head` are as for a Trainer.
    """

    def __init_subclass__(cls, name: str | None = None, blocks: BlockNames = None, head: str | None = None) -> None:
        def build(options: Mapping[str, object]) -> nn.Module:
            module = cls.__new__(cls)
            module.__dict__.update(options)
            cls.__init__(module)
            return module

        if name is not None:
            register(name, Blueprint(build, options_of(cls, without=nn.Module), blocks, head))
