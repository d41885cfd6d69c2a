"""`eLargeModel`: a config as an object, with EasyDeL's names. It imports no JAX until something is built."""

import os
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple, Self, cast

from easydel.infra.factory import TaskType

from . import builders
from .files import storage, writing
from .files.document import ConfigSource, read, unwrap
from .normalizer import normalize, resolve_task, validate
from .schema import Settings
from .types import ELMConfig
from .utils import load_elm_config
from .validation import inspect_config, load_settings
from .values import coerce_dtype, deep_merge, is_record, layered, lookup

# What a loaded model depends on, beside its own section.
_RUNTIME = ("loader", "sharding", "platform", "quantization", "base_config")


class _Trained(NamedTuple):
    before: dict[str, Any]  # the `model` section that was trained
    after: dict[str, Any]  # one that loads the result
    folder: str


class eLargeModel:
    """A config, given as a mapping or a path, and what it describes. Each `set_*` returns the object itself.

    After `train`, what is built or evaluated is the trained model, until the `model` section changes.
    """

    def __init__(self, config: ConfigSource) -> None:
        self._config: dict[str, Any] = dict(
            normalize(read(config).data) if is_record(config) else load_elm_config(config)
        )
        self._built: dict[str, tuple[list[Any], Any]] = {}  # by name: the sections that it was built from, and itself
        self._trained: _Trained | None = None

    @classmethod
    def from_json(cls, json_path: ConfigSource) -> Self:
        return cls(json_path)

    @classmethod
    def from_yaml(cls, yaml_path: ConfigSource) -> Self:
        return cls(yaml_path)

    @classmethod
    def from_pretrained(
        cls, model_name_or_path: str | os.PathLike[str], task: TaskType | str | None = None, **sections: Any
    ) -> Self:
        """For a Hub id or a folder, of which nothing is read yet. Keywords are the config's other sections."""
        return cls(layered(sections, {"model": _given(name_or_path=model_name_or_path, task=task)}))

    def __repr__(self) -> str:
        shown = {"model": self.model_name, "trainer": lookup(self._config, "trainer.trainer_type")}
        shown |= {
            "dtype": lookup(self._config, "loader.dtype"),
            "trained": run.folder if (run := self._run()) else None,
        }
        return f"eLargeModel({', '.join(f'{name}={value!r}' for name, value in _given(**shown).items())})"

    # Reading

    @property
    def config(self) -> ELMConfig:
        """The normalized config itself. `to_dict` gives a copy."""
        return cast(ELMConfig, self._config)

    @property
    def model_name(self) -> str:
        return self._config["model"]["name_or_path"]

    @property
    def task(self) -> TaskType:
        """`model.task`, or else the one that the model's config.json shows."""
        return resolve_task(self._config)

    @property
    def teacher_model_name(self) -> str | None:
        return lookup(self._config, "teacher_model.name_or_path")

    @property
    def reference_model_name(self) -> str | None:
        return lookup(self._config, "reference_model.name_or_path")

    def to_dict(self) -> dict[str, Any]:
        return deep_merge(self._config, {})

    def to_json(self, json_path: ConfigSource) -> None:
        """Writes the config, without any token."""
        storage.write_text(json_path, writing.dumps_for(json_path, self._config, "json"))

    def to_yaml(self, yaml_path: ConfigSource) -> None:
        """Writes the config, without any token."""
        storage.write_text(yaml_path, writing.dumps_for(yaml_path, self._config, "yaml"))

    def validate(self) -> None:
        """Raises `ConfigError` with every problem. Setters don't, since a config may be wrong between two of them."""
        validate(self._config)

    def get_trainer_config(self) -> dict[str, Any]:
        """The `trainer` section with every default, its method's included."""
        trainer = load_settings(self._config).trainer
        return {
            key: getattr(trainer, key, None) if value is None else value for key, value in trainer.to_dict().items()
        }

    # Changing. An argument that is None leaves its key as it is; other keywords are keys of the same section.

    def update_config(self, updates: Mapping[str, Any]) -> Self:
        """Mappings are merged, and anything else is replaced."""
        self._config = dict(normalize(layered(self._config, unwrap(updates).data)))
        return self

    def set_model(self, model_name_or_path: str | os.PathLike[str]) -> Self:
        self._trained = None
        return self._set("model", {}, name_or_path=model_name_or_path)

    def set_teacher_model(self, model_name_or_path: str | os.PathLike[str]) -> Self:
        return self._set("teacher_model", {}, name_or_path=model_name_or_path)

    def set_reference_model(self, model_name_or_path: str | os.PathLike[str]) -> Self:
        return self._set("reference_model", {}, name_or_path=model_name_or_path)

    def set_dtype(self, dtype: Any) -> Self:
        """Of both computation and weights. Under a float8, which is for products alone, weights are bf16."""
        return self._set("loader", {}, dtype=dtype, param_dtype="bf16" if coerce_dtype(dtype).itemsize == 1 else dtype)

    def set_sharding(
        self, axis_dims: Sequence[int] | None = None, axis_names: Sequence[str] | None = None, **keys: Any
    ) -> Self:
        return self._set("sharding", keys, axis_dims=axis_dims, axis_names=axis_names)

    def set_quantization(self, method: str | None = None, group_size: int | None = None, **keys: Any) -> Self:
        return self._set("quantization", keys, model=method, block_size=group_size)

    def set_esurge(
        self,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        hbm_utilization: float | None = None,
        **keys: Any,
    ) -> Self:
        sizes = {"max_model_len": max_model_len, "max_num_seqs": max_num_seqs}
        return self._set("esurge", keys, **sizes, hbm_utilization=hbm_utilization)

    def set_mixture(self, informs: Sequence[Mapping[str, Any]] | None = None, **keys: Any) -> Self:
        return self._set("mixture", keys, informs=informs)

    def add_dataset(
        self,
        data_files: Any = None,
        dataset_type: str | None = None,
        content_field: str | None = None,
        split: str | None = None,
        **keys: Any,
    ) -> Self:
        """Adds to `mixture.informs`: files, rows or a DataFrame, or a data set on the Hub by its id as the type."""
        files = None if isinstance(data_files, str) and data_files == dataset_type else data_files
        inform = _given(data_files=files, type=dataset_type, content_field=content_field, split=split) | keys
        return self.set_mixture([*(lookup(self._config, "mixture.informs") or ()), inform])

    def set_eval(
        self,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        batch_size: int | None = None,
        **keys: Any,
    ) -> Self:
        sampling = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p}
        return self._set("eval", keys, **sampling, batch_size=batch_size)

    def set_trainer(self, trainer_type: str | None = None, **keys: Any) -> Self:
        return self._set("trainer", keys, trainer_type=trainer_type)

    def _set(self, section: str, keys: Mapping[str, Any], /, **named: Any) -> Self:
        return self.update_config({section: _given(**named) | dict(keys)})

    # Building. A model is kept until `clear_cache`, or until a section that it depends on changes.

    def build_model(self, force_rebuild: bool = False) -> builders.Model:
        name = "trained" if self._run() else "model"
        return self._cached(name, lambda: builders.build_model(self._current()), force_rebuild)

    def build_teacher_model(self) -> builders.Model | None:
        """None if the config has none, as with the next two."""
        return self._build_other("teacher_model")

    def build_reference_model(self) -> builders.Model | None:
        return self._build_other("reference_model")

    def build_reward_model(self) -> builders.Model | None:
        return self._build_other("reward_model")

    def build_tokenizer(self, force_rebuild: bool = False) -> Any:
        def build() -> Any:
            settings = self._to_run()
            return _heavy("inference", "host.tokenizer:load_tokenizer")(settings.model, settings.loader)

        return self._cached("trained tokenizer" if self._run() else "tokenizer", build, force_rebuild)

    def build_esurge(self) -> Any:
        """A new engine, with the `esurge` settings. It shares the weights of a model that has been built or trained."""
        settings = self._to_run()
        if (model := self._loaded()) is None:
            _heavy("inference", "host.process:tune_process")()
            return _heavy("inference", "cli:build_engine")(_heavy("inference", "loading:open_config")(settings))
        return _heavy("inference", "engine:eSurge")(
            model, tokenizer=self.build_tokenizer(), **settings.esurge.to_dict()
        )

    def build_dataset(self) -> Iterable[dict[str, Any]] | None:
        """The rows of each of `mixture.informs` in turn: a list, or with `streaming` an iterator. None with no data."""
        settings = load_settings(self._config)
        if not settings.mixture.informs:
            return None
        rows = _heavy("trainers", "data.sources.informs:read_rows")(settings)
        return rows if settings.mixture.streaming else list(rows)

    def clear_cache(self) -> None:
        """Lets go of what has been built. A trained model is then loaded from its run folder."""
        self._built.clear()

    def _build_other(self, section: str) -> builders.Model | None:
        if not self._config.get(section):
            return None
        return self._cached(section, lambda: builders.build_model(self._config, section))

    def _cached(self, name: str, build: Callable[[], Any], afresh: bool = False) -> Any:
        if afresh or self._kept(name) is None:
            self._built.pop(name, None)  # First, since there may be no room for both.
            self._built[name] = self._sections(name), build()
        return self._built[name][1]

    def _kept(self, name: str) -> Any:
        sections, built = self._built.get(name, (None, None))
        return built if sections == self._sections(name) else None

    def _sections(self, name: str) -> list[Any]:
        own = name if name.endswith("_model") else "model"
        return [deep_merge(self._config.get(section) or {}, {}) for section in (own, *_RUNTIME)]

    def _loaded(self) -> builders.Model | None:
        return self._kept("trained" if self._run() else "model")

    def _run(self) -> _Trained | None:
        return self._trained if self._trained and self._trained.before == self._config["model"] else None

    def _current(self) -> dict[str, Any]:
        """What it takes to load and run the model, which after `train` is the trained one."""
        config = {name: self._config[name] for name in ("model", *_RUNTIME, "esurge", "eval") if name in self._config}
        if run := self._run():
            config["model"] = run.after
        return config | {"trainer": _given(seed=lookup(self._config, "trainer.seed")), "actions": []}

    def _to_run(self) -> Settings:
        return inspect_config(self._current()).for_scoring().accept()

    # Running

    def train(
        self, train_dataset: Any = None, eval_dataset: Any = None, reward_funcs: Any = None, **options: Any
    ) -> Any:
        """Trains or resumes, and gives the `TrainResult`. `options`, such as `callbacks`, are those of `train`.

        The data sets are whatever `data_files` takes, and stand in for the config's. A model that `build_model` gave
        before any training is the one that the run starts from.
        """
        config = layered(self._config, {"trainer": _given(reward_funcs=reward_funcs)})
        informs = lookup(config, "mixture.informs") or []
        if train_dataset is not None:
            informs = [{"data_files": train_dataset}]
        mixture: dict[str, Any] = {"informs": informs}
        if eval_dataset is not None and informs:
            first, *others = ({**inform, "eval_files": None, "eval_split": None} for inform in informs)
            mixture = {"informs": [first | {"eval_files": eval_dataset}, *others], "eval_fraction": 0}
        self._built.pop("trained", None)
        options = {"model": self._kept("model")} | options
        result = _heavy("trainers", "training:train")(layered(config, {"mixture": mixture}), **options)
        if not result.interrupted:
            self._trained, folder = None, result.folder.resolve()
            after = _heavy("trainers", "shipping.opening:trained_model")(folder, self._to_run())
            self._trained = _Trained(deep_merge(self._config["model"], {}), after, str(folder))
            self._built["trained"] = self._sections("trained"), result.model
            self._built["trained tokenizer"] = self._sections("trained"), result.tokenizer
        return result

    def eval(
        self,
        tasks: str | Sequence[str],
        num_fewshot: int | None = None,
        output_path: str | os.PathLike[str] | None = None,
    ) -> dict[str, Any]:
        """lm-eval's `results` on its `tasks`. Unset, `num_fewshot` is that of the `eval` section, or else 0."""
        settings = self._to_run()
        shots = (settings.eval.num_fewshot or 0) if num_fewshot is None else num_fewshot
        names = [tasks] if isinstance(tasks, str) else list(tasks)
        evaluate = _heavy("inference", "harness:evaluate")
        return evaluate(settings, names, num_fewshot=shots, output_path=output_path, model=self._loaded())


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _heavy(package: str, name: str) -> Any:
    """Something of a package above this one, which need not be installed."""
    if find_spec(f"easydel.{package}") is None:
        raise ImportError(f"That needs the easydel-{package} package, which is not installed")
    return pkgutil.resolve_name(f"easydel.{package}.{name}")
