"""`model.name: transformers`: any causal language model of transformers, on transformers' own code.

bindings/any_family.cpp calls the functions at the end, for imports and exports.
"""

import contextlib
import functools
import inspect
import itertools
import json
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, masking_utils

from rhea import ops
from rhea.adoption import Adoption, AtHead
from rhea.deferred_init import build_deferred
from rhea.hf_layers import ATTENTION, declare_experts, plug_in_recurrence
from rhea.model import Blueprint
from rhea.native import InputError
from rhea.plugins import OPTION_TYPES
from rhea.running import running
from rhea.trial import Trial

NO_SETTINGS = {"transformers_version", "dtype", "torch_dtype"}
NO_OPTIONS = {"name", "config", "trust_remote_code", "hf_assets_path", "model_type", "_name_or_path"}
WEIGHT_FILES = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|onnx|npz)\b")


@contextlib.contextmanager
def _as_input_errors(what: str) -> Iterator[None]:
    """transformers raises many kinds of errors for a config or a file that does not fit."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"transformers cannot {what}: {type(error).__name__}: {error}") from error


def _config_of(settings: dict[str, Any], trusts_code: bool) -> Any:
    kind = settings.get("model_type")
    if kind is None:
        raise InputError(
            "model.name: transformers needs a model. Set checkpoint.initial_load_in_hf, and name a folder with a "
            "config.json, or a model on the Hub, in checkpoint.initial_load_path."
        )
    if kind not in transformers.CONFIG_MAPPING and not trusts_code:
        way = " Its folder has code for it, which runs only with model.trust_remote_code: true."
        version = transformers.__version__
        raise InputError(f"transformers {version} has no model_type {kind!r}.{way if 'auto_map' in settings else ''}")
    with _as_input_errors("read the model's config"), tempfile.TemporaryDirectory() as folder:
        if trusts_code and "auto_map" in settings:
            return type(AutoConfig.from_pretrained(settings["_name_or_path"], trust_remote_code=True)).from_dict(
                settings
            )
        Path(folder, "config.json").write_text(json.dumps(settings))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _float32_names(module: nn.Module, dtype: torch.dtype) -> set[str]:
    """Those that transformers itself keeps in fp32."""
    patterns = [*(module._keep_in_fp32_modules_strict or ())]
    patterns += module._keep_in_fp32_modules or () if dtype == torch.float16 else ()
    return {name for name in module.state_dict() if any(re.search(pattern, name) for pattern in patterns)}


class AnyFamily(Blueprint):
    """model.config is the text of a config.json. Each number, word or truth value in it is an option too."""

    def __init__(self) -> None:
        super().__init__(self.from_config, {"config": "{}", "trust_remote_code": False}, None, None)
        self.settings: dict[str, Any] = {}
        self.changes: dict[str, object] = {}

    def option_groups(self) -> Iterator[dict[str, object]]:
        yield self.options
        with _as_input_errors("read model.config, which must be the text of a config.json"):
            self.settings = dict(json.loads(str(self.options["config"])))
        is_option = {key for key, value in self.settings.items() if isinstance(value, OPTION_TYPES)} - NO_OPTIONS
        self.changes = {key: self.settings[key] for key in sorted(is_option)}
        yield self.changes

    def loading(self) -> dict[str, Any]:
        """The arguments of transformers' constructors."""
        trusts_code = bool(self.options["trust_remote_code"])
        config = _config_of(self.settings | self.changes, trusts_code)
        return {"config": config, "dtype": torch.float32, "trust_remote_code": trusts_code}

    def from_config(self, options: object) -> nn.Module:
        arguments = self.loading()
        if (
            type(arguments["config"]) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            and "auto_map" not in self.settings
        ):
            raise InputError(f"transformers has no causal language model of the type {self.settings['model_type']}")
        with _as_input_errors("build the model"):
            return AutoModelForCausalLM.from_config(**arguments)

    def adopt(self, model: Any) -> Adoption:
        return _FamilyAdoption(self, model, *self.build_for(model.settings(), draws_always=False))

    def exported_config(self) -> str:
        return json.dumps(
            {key: value for key, value in (self.settings | self.changes).items() if key != "_name_or_path"}
        )


class _FamilyAdoption(Adoption):
    def __init__(
        self, family: AnyFamily, model: Any, module: nn.Module, first_values: Callable[[Tensor], Tensor] | None
    ) -> None:
        self.family = family
        for part in module.modules():
            declare_experts(part)
            plug_in_recurrence(part)
        head = next((name for name, part in module.named_modules() if part is module.get_output_embeddings()), None)
        super().__init__(model, module, None, head, first_values)

        places, length = getattr(module.config, "max_position_embeddings", None) or 0, self.settings.max_length
        tables = [part for part in module.modules() if isinstance(part, nn.Embedding)]
        if 0 < places < length and any(
            part is not module.get_input_embeddings() and 0 <= part.num_embeddings - places <= 2 for part in tables
        ):
            raise InputError(f"the model has a table of {places} positions, so seq_len cannot be {length}")

        configs = {id(part.config): part.config for part in module.modules() if hasattr(part, "config")}
        self.configs = [config for config in configs.values() if isinstance(config, transformers.PreTrainedConfig)]
        for config in self.configs:
            config.rhea_max_length = self.settings.max_length
            config.output_router_logits = config.output_hidden_states = False
        self.own_attention, self.own_experts = module.config._attn_implementation, module.config._experts_implementation
        self.takes_positions = "position_ids" in inspect.signature(module.forward).parameters
        takes_kernels = module._supports_flash_attn or module._supports_attention_backend
        self.use(ATTENTION if takes_kernels and module._can_set_attn_implementation() else self.own_attention)

    def float32_names(self) -> Collection[str]:
        return _float32_names(self.module, self.model.settings()["dtype"])

    def use(self, attention: str, experts: str | None = None) -> None:
        self.attention = attention
        for config in self.configs:
            config._attn_implementation, config._experts_implementation = attention, experts or self.own_experts

    def call_module(self, tokens: Tensor) -> Any:
        gives_positions = self.takes_positions and not self.weights.runs_own_layers
        more = {"position_ids": ops.positions(tokens)} if gives_positions else {}

        def documents_of(positions: Tensor) -> Tensor | None:
            """transformers' own function reads the positions on the host."""
            return None if self.attention == ATTENTION else ops.documents()

        with mock.patch.object(masking_utils, "find_packed_sequence_indices", documents_of):
            return self.module(input_ids=tokens, use_cache=False, **more)

    @contextlib.contextmanager
    def as_written(self, at_head: AtHead) -> Iterator[None]:
        attention = self.attention
        self.use("eager" if attention == ATTENTION else attention, experts="eager")
        running.is_as_written = True
        try:
            with super().as_written(at_head):
                yield
        finally:
            running.is_as_written = False
            self.use(attention)

    def at_some_length(self, check: str, *what: Any) -> None:
        trial = Trial(self, *what)
        getattr(trial, check)()
        if not self.passed and not trial.is_causal():
            raise InputError("the model's tokens see later ones. An encoder needs is_decoder in its config.")

    def run_trial(self, check: Callable[[], None]) -> None:
        """A model that fails the first trial gets its own attention back, then the eager one, and its own positions."""
        if self.passed:
            return super().run_trial(check)
        attentions, errors = dict.fromkeys([self.attention, self.own_attention, "eager"]), []
        for takes_positions, attention in itertools.product(dict.fromkeys([self.takes_positions, False]), attentions):
            self.takes_positions = takes_positions
            self.use(attention)
            try:
                super().run_trial(check)
            except Exception as error:
                errors.append(error)
                continue
            if attention != ATTENTION and ATTENTION in attentions:
                reason = str(errors[0]).partition("\n")[0]
                warnings.warn(f"the model keeps transformers' attention, since with rhea's: {reason}", stacklevel=1)
            return None
        raise errors[-1]


def settings_of(config_json: str) -> str:
    """What a config.json says of the language model."""
    settings = {key: value for key, value in json.loads(config_json).items() if key not in NO_SETTINGS}
    if settings.get("quantization_config"):
        raise InputError("it has a quantization_config. Under model.name: transformers, the weights must be plain.")
    if "text_config" in settings and settings["model_type"] in transformers.CONFIG_MAPPING:
        config = _config_of(settings, trusts_code=False)
        model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        if model is not None and model.config_class is not type(config):
            return settings_of(config.get_text_config().to_json_string())
    return json.dumps(settings, sort_keys=True)


def ignored_keys(config_json: str) -> list[str]:
    """With this key, transformers adds a loss that evens out the experts' loads."""
    settings = json.loads(settings_of(config_json))
    has_loss = settings.get("output_router_logits") and settings.get("router_aux_loss_coef", 1) != 0
    return ["output_router_logits"] if has_loss else []


def load(folder: str, adoption: _FamilyAdoption) -> tuple[Callable[[str], Tensor], str]:
    """Returns a function from a tensor's name to its values, and a note for the log.

    transformers renames and joins a file's tensors as it loads. That is recorded, and replayed for one at a time.
    """
    family, seed, report = adoption.family, adoption.settings.seed, {}

    def from_files() -> nn.Module:
        in_this_thread = mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")
        without_bar = mock.patch.object(transformers.utils.logging, "_tqdm_active", False)
        with _as_input_errors(f"load {folder}"), in_this_thread, without_bar:
            module, keys = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **family.loading())
        report.update(keys)
        return module

    has_weights = any(WEIGHT_FILES.search(file.name) for file in Path(folder).rglob("*"))
    build = from_files if has_weights else family.new_module
    module, recording = build_deferred(build, seed, draws=not has_weights, loads=has_weights)
    if missing := sorted(report.get("missing_keys", ())):
        raise InputError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    if untied := sorted(dict(module.named_parameters()).keys() - set(adoption.weights.names)):
        raise InputError(f"{untied[0]} differs from the embedding it is tied to. Set model.tie_word_embeddings=false.")
    note = "" if has_weights else f"{folder} has no weights, so they are drawn as transformers draws them"
    if left := sorted(report.get("unexpected_keys", ())):
        note = f"{len(left)} tensors, such as {left[0]}, are in the folder but not in the model, and are left out"
    tensors = module.state_dict(keep_vars=True)
    return lambda name: recording.values(tensors[name]), note


@functools.lru_cache(maxsize=1)
def _unusual_tensors(config_json: str) -> tuple[set[str], set[str]]:
    settings = json.loads(config_json)
    if settings["model_type"] not in transformers.CONFIG_MAPPING:  # An export runs no code of the folder's.
        return set(), set()
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(_config_of(settings, trusts_code=False), trust_remote_code=False)
    scalars = {name for name, parameter in module.named_parameters() if parameter.dim() == 0}
    return scalars, _float32_names(module, torch.float16)


def storage_of(name: str, config_json: str) -> tuple[bool, bool]:
    """Whether the tensor is a parameter without axes, and whether it stays in fp32."""
    scalars, in_float32 = _unusual_tensors(config_json)
    return name in scalars, name in in_float32
