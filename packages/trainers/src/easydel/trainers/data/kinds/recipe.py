"""How a model makes a text one vector, read from sentence-transformers' files and written as those."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypeVar

import pydantic

from easydel.infra.elarge_model import Settings
from easydel.infra.elarge_model.builders import hf_config_of
from easydel.infra.elarge_model.methods.embedding import POOLINGS, EmbeddingSettings
from easydel.infra.elarge_model.runs import declared_model
from easydel.infra.factory import TaskType, registry
from easydel.infra.factory.hub import Json, ModelFiles

T = TypeVar("T")
Role = Literal["query", "document", "text"]

MODULES, _MODEL, _NETWORK = "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"
_POOLING = "1_Pooling/config.json"
FILES = (MODULES, _MODEL, _NETWORK, _POOLING)
_OLDER_NETWORKS = tuple(f"sentence_{name}_config.json" for name in ("roberta", "distilbert", "xlm-roberta"))
_STAGES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus"), "text": ()}
# What the Transformer module's other keys must say, if anything, for it to be the plain network.
_PLAIN = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "unpad_inputs": True,
}


class _Module(pydantic.BaseModel):
    type: str
    path: str = ""


class _Model(pydantic.BaseModel):
    model_type: Literal["SentenceTransformer"] = "SentenceTransformer"
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    similarity_fn_name: str | None = None
    truncate_dim: pydantic.PositiveInt | None = None


class _Network(pydantic.BaseModel, extra="allow"):
    max_seq_length: pydantic.PositiveInt | None = None
    do_lower_case: bool = False
    tokenizer_args: dict[Literal["pad_token", "padding_side"], str] | None = None


@dataclass(frozen=True)
class Recipe:
    """Its fields are JSON, since a run's checkpoints record it."""

    width: int  # of the network
    pooling: list[str]  # Several are joined end to end.
    max_seq_length: int | None = None
    normalize: bool = True
    similarity: str = "cosine"
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    include_prompt: bool = True
    lower_case: bool = False
    truncate_dim: int | None = None
    padding: dict[str, str] = field(default_factory=dict)  # what transformers' tokenizer needs to pad as we do

    @property
    def cosine(self) -> bool:
        return self.normalize or self.similarity == "cosine"

    def prompt(self, role: Role) -> str:
        """That of `encode_query`, `encode_document` or `encode`."""
        named = [self.prompts[name] for name in _PROMPT_NAMES[role] if name in self.prompts]
        return next(filter(None, named), "") if named else self.prompts.get(self.default_prompt_name or "", "")

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """The model's own, or a plain network's usual one, as the `trainer` section changes it."""
        config, trainer = hf_config_of(settings, "model"), settings.trainer
        width = next((config[name] for name in ("hidden_size", "dim", "n_embd") if name in config), None)
        if width is None or config.get("is_encoder_decoder"):
            raise ValueError(f"{settings.model.name_or_path} is no text encoder or decoder, so it gives no embeddings.")
        if config.get("is_causal") is False:
            why = "attends both ways (is_causal in its config.json), and a decoder here reads only earlier tokens"
            raise ValueError(f"{settings.model.name_or_path} {why}.")
        if files := next((one for one in _places(settings) if one.find(MODULES)), None):
            recipe = cls._read(files, width)
        else:
            is_decoder = TaskType.CAUSAL_LM in registry.classes(str(config.get("model_type")))
            recipe = cls(width, ["lasttoken" if is_decoder else "mean"])
        recipe = recipe._changed(trainer) if isinstance(trainer, EmbeddingSettings) else recipe
        if recipe.similarity not in ("cosine", "dot"):
            cure = "set trainer.normalize_embeddings to true for cosines, or to false for dot products"
            raise ValueError(f"{files} compares embeddings by {recipe.similarity}, which is not supported; {cure}.")
        return recipe

    @classmethod
    def _read(cls, files: ModelFiles, width: int) -> Self:
        found = files.find_all([*FILES, *_OLDER_NETWORKS])
        model = _parsed(files, _MODEL, _Model) if _MODEL in found else _Model()
        modules = _parsed(files, MODULES, list[_Module])
        names = [
            one.type.rpartition(".")[2] if one.type.startswith("sentence_transformers.") else one.type
            for one in modules
        ]
        if names not in ([*_STAGES][:2], [*_STAGES]):
            foreign = " or ".join(dict.fromkeys(name for name in names if name not in _STAGES))
            why = f"has a {foreign} module, which can't be run here" if foreign else f"has the modules {names}"
            raise ValueError(f"{files} {why}. Its {MODULES} must list Transformer, Pooling and perhaps Normalize.")
        if modules[0].path not in ("", "."):
            raise ValueError(
                f"{files} keeps its network in {modules[0].path}: save it with a newer sentence-transformers."
            )
        name = next((name for name in (_NETWORK, *_OLDER_NETWORKS) if name in found), None)
        network = _parsed(files, name, _Network) if name else _Network()
        if odd := [key for key, value in (network.model_extra or {}).items() if value and value != _PLAIN.get(key)]:
            raise ValueError(f"The {name} of {files} sets {', '.join(odd)}, which can't be honoured here.")

        pooling = _parsed(files, name := f"{modules[1].path}/config.json", Json)
        flagged = [mode for mode, flag in zip(POOLINGS, _FLAGS, strict=True) if pooling.get(f"pooling_mode_{flag}")]
        modes = pooling.get("pooling_mode") or flagged or "mean"
        modes = modes if isinstance(modes, list) else [modes]
        if any(mode not in POOLINGS for mode in modes):
            raise ValueError(f"The {name} of {files} pools by {modes}; the known ways are {', '.join(POOLINGS)}.")
        return cls(
            width,
            modes,
            network.max_seq_length,
            normalize="Normalize" in names,
            similarity=model.similarity_fn_name or "cosine",
            prompts={name: text or "" for name, text in (model.prompts or {}).items()},
            default_prompt_name=model.default_prompt_name,
            include_prompt=bool(pooling.get("include_prompt", True)),
            lower_case=network.do_lower_case,
            truncate_dim=model.truncate_dim,
        )

    def _changed(self, trainer: EmbeddingSettings) -> Self:
        prompts, changes = dict(self.prompts), dict[str, Any]()
        given: dict[Role, str | None] = {"query": trainer.query_prompt, "document": trainer.document_prompt}
        for role, text in given.items():
            # Under every name that a release of sentence-transformers may look it up by.
            names = [name for name in _PROMPT_NAMES[role] if name == role or name in prompts]
            prompts |= {role: self.prompt(role)} if text is None else dict.fromkeys(names, text)
        if trainer.pooling_strategy:
            changes["pooling"] = [trainer.pooling_strategy]
        if (unit := trainer.normalize_embeddings) is not None:
            changes |= {"normalize": unit, "similarity": "cosine" if unit else "dot"}
        if "max_length" in trainer.model_fields_set:
            changes["max_seq_length"] = trainer.max_length
        changed = replace(self, prompts=prompts, **changes)
        if (most := max(trainer.matryoshka_dims or [0])) > (size := self.width * len(changed.pooling)):
            raise ValueError(f"trainer.matryoshka_dims has {most}, and the model's embeddings have {size} values.")
        return changed

    def files(self) -> dict[str, bytes]:
        """In the older spelling, which sentence-transformers' newer releases read too."""
        modules = [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
            for index, (name, path) in enumerate([*_STAGES.items()][: 2 + self.normalize])
        ]
        pooling: Json = {
            f"pooling_mode_{flag}": mode in self.pooling for mode, flag in zip(POOLINGS, _FLAGS, strict=True)
        }
        if self.pooling != [mode for mode in POOLINGS if mode in self.pooling]:
            pooling = {"pooling_mode": self.pooling}
        model = {"prompts": self.prompts, "default_prompt_name": self.default_prompt_name}
        network = {"max_seq_length": self.max_seq_length, "do_lower_case": self.lower_case}
        contents = {
            MODULES: modules,
            _MODEL: model | {"similarity_fn_name": self.similarity} | _if_set(truncate_dim=self.truncate_dim),
            _NETWORK: network | _if_set(tokenizer_args=self.padding),
            _POOLING: {"word_embedding_dimension": self.width, **pooling, "include_prompt": self.include_prompt},
        }
        return {name: (json.dumps(content, indent=2) + "\n").encode() for name, content in contents.items()}


def _places(settings: Settings) -> list[ModelFiles]:
    """The adapter, if there is one, and then the model."""
    model, loader = declared_model(settings.model), settings.loader
    places = [(model.adapter, None), (model.name_or_path, model.revision)]
    return [ModelFiles(name, revision, loader.token, loader.cache_dir) for name, revision in places if name]


def is_embedder(settings: Settings) -> bool:
    """By its files. Rerankers have those too, and an adapter may have made a classifier of its base."""
    files = _places(settings)[0]
    return bool(files.find(MODULES)) and (files.json(_MODEL) or {}).get("model_type") in (None, "SentenceTransformer")


def recorded_files(data: Mapping[str, Any]) -> dict[str, bytes]:
    """What a run's exports hold beside the network, from the fingerprint of its data."""
    return Recipe(**data["recipe"]).files() if "recipe" in data else {}


def _if_set(**values: object) -> Json:
    return {name: value for name, value in values.items() if value}


def _parsed(files: ModelFiles, name: str, form: type[T]) -> T:
    if not (path := files.find(name)):
        raise FileNotFoundError(f"{files} lacks {name}, which its {MODULES} calls for.")
    try:
        return pydantic.TypeAdapter(form).validate_python(json.loads(path.read_bytes()))
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "its content"
        raise ValueError(f"The {name} of {files} can't be used. For {place}: {problem['msg']}.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The {name} of {files} is not valid JSON: {error}") from None
