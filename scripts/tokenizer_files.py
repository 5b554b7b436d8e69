"""A tokenizer's files: those that --tokenizer names, and the copy that goes with prepared data into an export."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from input_files import InputError
from tokenizers import Tokenizer

CONFIG, TOKEN_MAP = "tokenizer_config.json", "special_tokens_map.json"
TEMPLATE, MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
VOCABULARIES = ("added_tokens.json", "tokenizer.model", "vocab.json", "merges.txt", "vocab.txt", "spiece.model")
COMPANIONS = (CONFIG, TOKEN_MAP, *VOCABULARIES, TEMPLATE, f"{MORE_TEMPLATES}/*.jinja")
# With these settings, transformers would build another tokenizer than tokenizer.json describes.
OVERRIDES = ("auto_map", "add_bos_token", "add_eos_token", "add_prefix_space", "tokenizer_file", "fast_tokenizer_files")


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


class TokenizerFiles:
    """`name` is a tokenizer.json, a folder, or a name on the Hugging Face hub."""

    def __init__(self, name: str) -> None:
        self.name, path = name, Path(name)
        if not path.exists():
            from huggingface_hub import snapshot_download

            with self.loading():
                path = Path(snapshot_download(name, allow_patterns=["tokenizer.json", *COMPANIONS]))
        self.file = path / "tokenizer.json" if path.is_dir() else path
        self.folder = self.file.parent
        self.config, self.token_map = self.read_settings(CONFIG), self.read_settings(TOKEN_MAP)

    @contextmanager
    def loading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The libraries raise no narrower type.
            message = f"cannot load the tokenizer {self.name!r}, as a file, a folder or from the hub: {error}"
            raise InputError(message) from error

    def read_settings(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / name).read_bytes()))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError) as error:
            raise InputError(f"the tokenizer's {name} is not JSON: {error}") from error

    def load(self) -> Tokenizer:
        with self.loading():
            tokenizer = Tokenizer.from_file(str(self.file))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def end_token(self) -> str | None:
        """The eos_token that the files declare."""
        token = self.config.get("eos_token") or self.token_map.get("eos_token")
        return str(token["content"] if isinstance(token, dict) else token) if token else None

    @contextmanager
    def for_transformers(self) -> Iterator[str]:
        """What to give AutoTokenizer, which knows a tokenizer's file only by its usual name."""
        if not Path(self.name).is_file():
            yield self.name
        elif self.file.name == "tokenizer.json":
            yield str(self.folder)
        else:
            with tempfile.TemporaryDirectory() as folder:
                self.save(Path(folder), self.load(), {})
                yield folder

    def save(self, target: Path, tokenizer: Tokenizer, tokens: dict[str, str]) -> None:
        """Writes a folder from which transformers loads just this tokenizer. `tokens` has eos_token and the like."""
        target.mkdir(exist_ok=True)
        for path in (path for pattern in COMPANIONS for path in self.folder.glob(pattern)):
            copy = target / path.relative_to(self.folder)
            copy.parent.mkdir(exist_ok=True)
            if not (copy.exists() and copy.samefile(path)):
                shutil.copyfile(path, copy)
        tokenizer.save(str(target / "tokenizer.json"), pretty=False)
        # A model's own class brings rules for splitting text, which need not be those that gave the ids.
        config = {key: value for key, value in self.config.items() if key not in OVERRIDES}
        write_json(target / CONFIG, config | tokens | {"tokenizer_class": "PreTrainedTokenizerFast"})
        if self.token_map:
            write_json(target / TOKEN_MAP, self.token_map | tokens)

    def save_for_chat(self, target: Path, tokenizer: Any) -> None:
        """Like save(), for the transformers tokenizer that rendered the conversations, with its templates."""
        self.config.pop("chat_template", None)
        tokens = {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
        self.save(target, tokenizer.backend_tokenizer, tokens)
        templates = tokenizer.chat_template
        if isinstance(templates, str):  # transformers would prefer one of this name for conversations with tools.
            (target / MORE_TEMPLATES / "tool_use.jinja").unlink(missing_ok=True)
            templates = {"default": templates}
        for name, template in templates.items():
            path = target / TEMPLATE if name == "default" else target / MORE_TEMPLATES / f"{Path(name).name}.jinja"
            path.parent.mkdir(exist_ok=True)
            path.write_text(template, encoding="utf-8")
