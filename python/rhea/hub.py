"""Models by their name on the Hugging Face Hub."""

import functools
from pathlib import Path

import huggingface_hub

from rhea.native import InputError

ASSETS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
WEIGHTS = ["model*.safetensors", "pytorch_model*.bin", "adapter_model.safetensors"]
"""The first of these that a model has is enough."""


@functools.cache
def download(name: str, with_weights: bool) -> str:
    """Returns the folder in the local cache. Nothing that is fetched is run."""

    def fetch(patterns: list[str]) -> str:
        try:
            return str(huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
        except (OSError, ValueError, huggingface_hub.errors.HfHubHTTPError) as error:
            raise InputError(f"The Hub does not give a model of that name: {str(error).splitlines()[0]}") from None

    if not with_weights:
        return fetch(ASSETS)
    for pattern in WEIGHTS:
        if any(Path(folder := fetch([*ASSETS, pattern])).glob(pattern)):
            return folder
    raise InputError(f"The Hub's model of that name has no {' or '.join(WEIGHTS)}")
