"""A model's tokenizer, chat template and processor files, read without transformers."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import tokenizers

from easydel.infra.etils.notices import warn_once
from easydel.infra.factory.hub import Json, ModelFiles, read_json

from ..staging import local_folder, staged, write_files
from . import token_lists
from .special_tokens import Given, SpecialTokens
from .template import RULES, ChatTemplate, Message, TemplateOptions
from .token_lists import TokenLists
from .tokenizer_class import with_same_ids

_NO_TEMPLATE = "none"  # Prompts are joined to their replies, and an export keeps the model's own template.
_UNHASHED = "sentencepiece.bpe.model"  # Recorded digests lack it; the tokenizer.json made from it counts.
VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "tokenizer.model", "spiece.model", _UNHASHED)
TEMPLATES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
FILES = (
    *VOCABULARIES,
    "merges.txt",
    "added_tokens.json",
    "normalizer.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "chat_template.json",
    *TEMPLATES.values(),
    *PROCESSOR_FILES,
    "video_preprocessor_config.json",
)
MODEL_FILES = ("config.json", "generation_config.json")
ALL_FILES = (*FILES, *MODEL_FILES)
# Left beside another tokenizer's files, any of these would change what transformers loads.
OVERRIDING = ("chat_template.jinja", "chat_template.json", "special_tokens_map.json", "added_tokens.json")


class Tokenizer:
    """Turns text and chats into ids and back. A model that reads no text has one too, for its processor's files."""

    def __init__(
        self,
        name: str,
        files: Mapping[str, Path],
        chat_template: str | None = None,
        processor_kwargs: Mapping[str, Any] | None = None,
        template_options: TemplateOptions | None = None,
        special_tokens: Given | None = None,
    ):
        self.template_options = template_options or TemplateOptions()
        self.rules = self.template_options.rules
        self.processor_kwargs = dict(processor_kwargs or {})
        self._name, self._files, self._template_override = name, files, chat_template
        self._originals: Mapping[str, Path] = {}  # the model's own files, which settings may have replaced
        self.special_tokens = SpecialTokens.of(special_tokens)
        self.new_ids: list[int] = []  # of the special tokens that the vocabulary lacked
        self._edited: dict[str, bytes] = {}  # the files that special tokens change
        self.model_config, self.generation_config = map(self._json, MODEL_FILES)
        if texts := self.special_tokens.texts:
            new = [text for text in texts if self.backend.token_to_id(text) is None]
            self._edited = self.special_tokens.added_to(self.backend, self._lists)
            del self._lists
            self.new_ids = [self._id_of(text) for text in new]

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | os.PathLike[str],
        *,
        tokenizer: str | os.PathLike[str] | None = None,
        chat_template: str | None = None,
        processor_kwargs: Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template_date: str | None = None,
        special_tokens: Given | None = None,
        rules: int = RULES,
        revision: str | None = None,
        convert: Callable[[str, Mapping[str, Path]], Mapping[str, Path]] | None = None,
        **access: Any,
    ) -> Self:
        """The keywords are those of a config's `model` section, and the Hub's token and cache_dir.

        Older models have a bare vocabulary. `convert(name, files)` gives their files with a tokenizer.json.
        """
        name = str(name_or_path)
        files = originals = ModelFiles(name, revision, **access).find_all(ALL_FILES)
        if tokenizer and str(tokenizer) != name:
            name = str(tokenizer)
            kept = {file: path for file, path in files.items() if file in MODEL_FILES or "processor" in file}
            files = ModelFiles(name, **access).find_all(ALL_FILES) | kept
        if convert and "tokenizer.json" not in files and any(file in files for file in VOCABULARIES):
            converted = convert(name, files)
            # A new config has all that counted in the older lists, which would now win over it.
            stale = token_lists.FILES if rules > 1 and "tokenizer_config.json" in converted else ()
            files = {**{file: path for file, path in files.items() if file not in stale}, **converted}
        if processor_kwargs and not any(file in files for file in PROCESSOR_FILES):
            raise ValueError(f"model.processor_kwargs is set, but {name} has no processor for images or audio")
        own = {"revision": revision} if chat_template == str(name_or_path) else {}
        if template := _template_text(chat_template, access | own):
            try:
                ChatTemplate(template, {}, (), ())  # Otherwise the first row would be blamed.
            except ValueError as error:
                raise ValueError(f"model.chat_template: {error}") from None
        options = TemplateOptions(dict(chat_template_kwargs or {}), chat_template_date, rules)
        made = cls(name, files, template, processor_kwargs, options, special_tokens)
        made._originals = originals
        return made

    @property
    def sources(self) -> list[Path]:
        """The files that it was read from, with the model's config.json."""
        return list(self._files.values())

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with whatever the tokenizer adds, such as BOS."""
        return self.backend.encode(text).ids

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        return self.backend.decode([int(token) for token in ids], skip_special_tokens=skip_special_tokens)

    def encode_prompt(self, prompt: str | list[Message], system: str | None = None) -> list[int]:
        """The ids after which the model should reply: in the chat template if there is one. `system` needs one."""
        if isinstance(prompt, str):
            if not self.has_template and system is None:
                return self.encode(prompt)
            prompt = [{"role": "user", "content": prompt}]
        if system is not None:
            prompt = [{"role": "system", "content": system}, *prompt]
        return self._encode_bare(self.template().render(prompt, prompt=True))

    def encode_exchange(self, prompt: str | list[Message], reply: str) -> list[int]:
        """The ids of a prompt with its reply, as one side of a preference pair has them."""
        if isinstance(prompt, str):
            if not self.has_template:
                return [*self.affixes[0], *self._encode_bare(prompt + reply), *self.eos]
            prompt = [{"role": "user", "content": prompt}]
        return self._encode_bare(self.template().render_whole([*prompt, {"role": "assistant", "content": reply}]))

    def _encode_bare(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    @property
    def rows_needed(self) -> int:
        """How many rows an embedding must have to hold `special_tokens`."""
        return max((self._id_of(text) + 1 for text in self.special_tokens.texts), default=0)

    @cached_property
    def pad_id(self) -> int:
        # A tokenizer may name a padding token for which the model has no row.
        size = (self.model_config.get("text_config") or self.model_config).get("vocab_size")
        pads = [
            token for token in self._ids("pad") if self.rules == 1 or not size or token < max(size, self.rows_needed)
        ]
        return next(iter(pads + self._ids("eos")), 0)

    @cached_property
    def stop_ids(self) -> list[int]:
        """Every id that ends a reply, according to the tokenizer, the model's configs or the chat template."""
        closer = self.backend.token_to_id(self.template().end_of_turn) if self.has_template else None
        return list(
            dict.fromkeys(self._ids("eos") + ([closer] if closer is not None and closer in self._added else []))
        )

    @property
    def turn_ends(self) -> list[int]:
        """The one of `stop_ids` with which the chat template closes a reply, or else `eos`."""
        closer = self.template().end_of_turn if self.has_template else None
        return [token for token in self.stop_ids if self.backend.id_to_token(token) == closer] or list(self.eos)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write the tokenizer, the chat template and the processor's files, as transformers reads them."""
        folder = local_folder(folder)
        files = {name: content for name, content in self.contents().items() if not _holds(folder / name, content)}
        with staged(folder) as staging:
            write_files(staging, files)
        self.check_leftovers(folder)

    def check_leftovers(self, folder: str | os.PathLike[str]) -> None:
        """Warns of files that would override `contents`. Copies of the model's own, which it saves itself, can go."""
        for name in sorted({*OVERRIDING, *TEMPLATES.values()} - self.contents().keys()):
            path, original = Path(folder, name), self._originals.get(name)
            if path.is_file() and original and _is_copy(path, original):
                path.unlink()
            elif path.is_file():
                warn_once(f"{path} overrides the tokenizer that was saved beside it; remove it unless you want that.")

    def contents(self) -> dict[str, bytes]:
        """What `save_pretrained` writes, by file name."""
        return dict(self._contents)

    @cached_property
    def _contents(self) -> dict[str, bytes]:
        files = {name: path.read_bytes() for name, path in self._files.items() if name in FILES} | self._edited
        changed = {}
        if self._template_override and self._template_override != _NO_TEMPLATE:
            files = {name: content for name, content in files.items() if "chat_template" not in name}
            files["chat_template.jinja"] = self._template_override.encode()
            changed["tokenizer_config.json"] = self._json("tokenizer_config.json")
            changed["tokenizer_config.json"].pop("chat_template", None)
        for name in PROCESSOR_FILES if self.processor_kwargs else ():
            settings = self._json(name)
            nested = settings.get("image_processor") or settings.get("feature_extractor")
            if own := nested or (settings if name == "preprocessor_config.json" else None):
                own.update(self.processor_kwargs)
                changed[name] = settings
        files |= {name: json.dumps(settings, indent=2).encode() for name, settings in changed.items()}
        return with_same_ids(files, self.model_config, self.rules)

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        if "tokenizer.json" not in self._files:
            raise FileNotFoundError(f"{self._name} has no tokenizer.json; set model.tokenizer to a model that has one")
        path = self._files["tokenizer.json"]
        return self._lists.load(self._edited.get("tokenizer.json") or path.read_bytes(), path)

    @cached_property
    def eos(self) -> tuple[int, ...]:
        """The id that ends a document, if there is one."""
        return tuple(self._ids("eos")[:1])

    @cached_property
    def bos(self) -> tuple[int, ...]:
        return tuple(self._ids("bos")[:1])

    @cached_property
    def affixes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids that the tokenizer puts before and after every text."""
        sample = self.backend.encode("a")
        own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        return (tuple(sample.ids[: own[0]]), tuple(sample.ids[own[-1] + 1 :])) if own else (tuple(sample.ids), ())

    @property
    def has_template(self) -> bool:
        return "default" in self._templates

    def template(self, tools: Any = None) -> ChatTemplate:
        if not self.has_template:
            raise ValueError(
                f"{self._name} has no chat template; set model.chat_template to a Jinja template, a file that holds "
                "one, or a model whose template to borrow"
            )
        return (tools and self._templates.get("tool_use")) or self._templates["default"]

    @property
    def processor_folder(self) -> Path:
        for name in PROCESSOR_FILES:
            if name in self._files:
                return self._files[name].parent
        raise FileNotFoundError(f"{self._name} has no preprocessor_config.json, which images and audio need")

    @cached_property
    def digest(self) -> str:
        """Of the files and the settings that replace parts of them. Runs record it, so its form is fixed."""
        files = {name: _digest(path.read_bytes()) for name, path in self._files.items() if name != _UNHASHED}
        described = [files, self._template_override, self.processor_kwargs, *[self.special_tokens] * bool(self._edited)]
        return _digest(json.dumps(described, sort_keys=True, default=str).encode())

    @property
    def uses_date(self) -> bool:
        """Whether a chat's ids may depend on `template_options.date`."""
        return any(template.uses_date for template in self._templates.values())

    @property
    def cache_key(self) -> str:
        """Changes when anything that shapes the ids does."""
        options = self.template_options
        day = (options.date or date.today().isoformat()) if self.uses_date else None
        return _digest(json.dumps([self.digest, dict(options.kwargs), self.rules, day], default=str).encode())

    def _json(self, name: str) -> Json:
        if name in self._edited:
            return json.loads(self._edited[name])
        return read_json(self._files[name]) if name in self._files else {}

    @cached_property
    def _lists(self) -> TokenLists:
        config, special_map, added = map(self._json, token_lists.FILES)
        return TokenLists(config, special_map, added, self.rules)

    @cached_property
    def _added(self) -> dict[int, str]:
        return {index: token.content for index, token in self.backend.get_added_tokens_decoder().items()}

    def _id_of(self, token: str) -> int:
        return cast(int, self.backend.token_to_id(token))

    def _ids(self, role: str) -> list[int]:
        """Every id given for "bos", "eos" or "pad"; the tokenizer's own comes first."""
        if "tokenizer.json" not in self._files:
            return []
        ids = [self.backend.token_to_id(self._lists.named.get(f"{role}_token", ""))]
        for config in (self.generation_config, self.model_config, self.model_config.get("text_config") or {}):
            value = config.get(f"{role}_token_id")
            ids += value if isinstance(value, list) else [value]
        return [token for token in ids if token is not None and token >= 0 and self.backend.id_to_token(token)]

    @cached_property
    def _template_sources(self) -> dict[str, str]:
        if self._template_override:
            return {} if self._template_override == _NO_TEMPLATE else {"default": self._template_override}
        inline = self._json("chat_template.json").get("chat_template")
        inline = inline or self._json("tokenizer_config.json").get("chat_template") or []
        sources = {"default": inline} if isinstance(inline, str) else {one["name"]: one["template"] for one in inline}
        for name, file in TEMPLATES.items():
            if file in self._files:
                sources[name] = self._files[file].read_text(encoding="utf-8-sig")
        return sources

    @cached_property
    def _templates(self) -> dict[str, ChatTemplate]:
        if not self._template_sources:
            return {}
        ends = {"bos_token": self.bos, "eos_token": self.eos}
        variables = {name: str(self.backend.id_to_token(ids[0])) for name, ids in ends.items() if ids}
        stops = [self._added[token] for token in self._ids("eos") if token in self._added]
        variables, added = variables | self._lists.named, list(self._added.values())
        return {
            name: ChatTemplate(source, variables, added, stops, self.template_options)
            for name, source in self._template_sources.items()
        }


def _template_text(setting: str | None, access: Mapping[str, Any]) -> str | None:
    """`model.chat_template` is a template, a file that holds one, or a model that has one."""
    if not setting or setting == _NO_TEMPLATE or "{{" in str(setting) or "{%" in str(setting):
        return setting
    if (path := Path(setting).expanduser()).is_file():
        return path.read_text(encoding="utf-8-sig")
    if path.suffix in (".jinja", ".j2", ".txt"):
        raise FileNotFoundError(f"model.chat_template: {setting} does not exist")
    return Tokenizer.from_pretrained(setting, **access).template().source


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def _is_copy(path: Path, original: Path) -> bool:
    return original.is_file() and not path.samefile(original) and path.read_bytes() == original.read_bytes()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
