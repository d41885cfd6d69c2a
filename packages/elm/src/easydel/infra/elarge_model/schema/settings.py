"""A whole config, and what a training method adds to it."""

from functools import partial
from typing import Any, ClassVar, NamedTuple

from easydel.infra.factory import TaskType

from ..problems import Findings
from . import sections
from .keys import Section, declared, key
from .metrics import CONTINUES_TEXT, with_watched

MODEL_SECTIONS = ("model", "reference_model", "teacher_model", "reward_model")
PROMPT_LIMITS = ("trainer.max_prompt_length", "trainer.max_completion_length")

# Keys that several methods declare, each with its own usual value.
beta_key = partial(key, "The method's beta.", ge=0, aliases=("kl_coef", "lambda_orpo"))
temperature_key = partial(key, "Divides the logits.", gt=0)


class Traits(NamedTuple):
    """What config tooling knows of a method without importing it."""

    method: str  # "module:Class" of its `Method`
    kind: str | None = None  # of batch, such as "tokens", "pairs" or "prompts"; None follows the model's task
    tasks: tuple[TaskType, ...] = CONTINUES_TEXT  # empty: any
    uses: tuple[str, ...] | None = ()  # of the shared keys that only some methods read, by path; None: any key at all
    scores: bool = False  # whether it trains a classifier with one output
    takes_dict: bool = False  # whether its `Method` reads the settings as a plain dict
    figures: tuple[str, ...] | None = None  # what an evaluation reports beside the loss; None leaves that to `train`
    usual_rate: float | None = None  # a learning rate that suits it, if the shared default doesn't
    packs: bool = False  # whether `mixture.pack_tokens` applies to its pairs, with no change to what a step holds


class MethodSettings(sections.TrainerSettings):
    """The `trainer` section under one method. A subclass adds the method's keys, traits and rules, and needs no JAX.

    It is registered under its `trainer_type` in the entry-point group `easydel.method_settings`.
    """

    method_traits: ClassVar[Traits] = Traits("", tasks=(), uses=None, takes_dict=True)

    def batch_kind(self) -> str | None:
        """The kind of batch, for a method whose settings decide it."""
        return self.method_traits.kind

    def own_figures(self) -> tuple[str, ...] | None:
        """What an evaluation reports beside the loss, for a method whose settings decide it."""
        return self.method_traits.figures

    def length_limits(self) -> tuple[int, int | None, int | None]:
        """For the data: the most tokens of a row, of its prompt and of its completion."""
        return self.max_length, self.max_prompt_length, self.max_completion_length

    def check_rules(self, settings: "Settings", found: Findings) -> None:
        """Records with `found.error(path, message)` what is wrong for this method. It reads no weights or data.

        `found.obstacle` is for what stops only training.
        """

    def check_task(self, settings: "Settings", task: TaskType, found: Findings) -> None:
        """The rules that need the model's task. They are tried once the config or config.json shows it."""


class Settings(Section):
    """A whole config, as `load_settings` gives it."""

    model: sections.ModelSettings = key("The model to load or train.", ...)
    reference_model: sections.ModelSettings | None = key(
        "The baseline. Unset: `model` as it starts.", aliases=("reference",)
    )
    teacher_model: sections.ModelSettings | None = key("The teacher.", aliases=("teacher",))
    reward_model: sections.ModelSettings | None = key("A classifier that scores samples.")
    loader: sections.LoaderSettings = key("Number formats and downloads.")
    sharding: sections.ShardingSettings = key("The device mesh.")
    platform: sections.PlatformSettings = key("Kernels and devices. An explicit choice never falls back.")
    quantization: sections.QuantizationSettings = key("Smaller frozen weights, for QLoRA and inference.")
    base_config: sections.BaseConfigSettings = key("How the model is run.")
    mixture: sections.MixtureSettings = key("The data.")
    trainer: MethodSettings = key("The method, the optimizer and the run folder.")
    esurge: sections.ESurgeSettings = key("The inference engine. A bad value stops only what would start it.")
    serve: sections.ServeSettings = key("The server. These keys may also stand under the `serve` action.")
    eval: sections.EvalSettings = key("Scoring, by metrics or by lm-eval. A bad value stops only what would use it.")
    actions: list[str | dict[str, Any]] = key(
        "What `easydel run` does, in order: `validate`, `train`, `eval`, `export`, `serve`, `print`, `to_json: FILE`, "
        "`to_yaml: FILE`. With `tasks`, and perhaps `num_fewshot` and `output_path`, under it, `eval` runs lm-eval.",
        ["train"],
    )
    format_version: int | None = key("Written into a run folder's config.json.", no_effect=True)
    versions: dict[str, str] | None = key("Written into a run folder's config.json.", no_effect=True)

    @property
    def trains(self) -> bool:
        """Whether this describes training, rather than only a model to load."""
        keys = declared(type(self.trainer))
        tuned = any(value != keys[name].key.default for name, value in self.trainer.to_dict().items())
        return "train" in self.actions and (tuned or bool(self.mixture.informs))

    @property
    def runs_tasks(self) -> bool:
        """Whether an action runs lm-eval."""
        return any(isinstance(action, dict) and "eval" in action for action in self.actions)

    @property
    def metrics(self) -> list[str]:
        """Those of `eval.metrics`, and the one that chooses the best checkpoint, unless the method reports that."""
        own = self.trainer.own_figures()  # If only the method itself knows them, `train` decides.
        return (
            self.eval.metrics
            if own is None
            else with_watched(self.eval.metrics, self.trainer.metric_for_best_model, own)
        )
