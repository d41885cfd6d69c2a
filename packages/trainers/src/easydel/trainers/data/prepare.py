"""From a config to data that is ready to batch."""

import hashlib
import inspect
import logging
import pkgutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from easydel.inference.host.cache import cache_folder, cached, digest, file_digest
from easydel.infra.base_module.text import RULES, Tokenizer
from easydel.infra.elarge_model import Settings, load_settings
from easydel.infra.elarge_model.validation import inspect_config
from easydel.infra.etils.notices import warn_once
from easydel.infra.etils.text import detect_encoding
from easydel.infra.factory import TaskType
from easydel.infra.factory.hub import Json
from easydel.trainers.data.batching.convert import convert
from easydel.trainers.data.batching.holdout import hold_out
from easydel.trainers.data.batching.split import Corpus, Layout, Split, StoredSplit
from easydel.trainers.data.batching.store import Store, is_current, write_store
from easydel.trainers.data.kinds.base import Kind, Limits
from easydel.trainers.data.sources.informs import open_sources
from easydel.trainers.data.sources.source import Source

logger = logging.getLogger(__name__)

# Imported on demand, so that text never loads an image library.
_KINDS = {
    "tokens": "text:Tokens",
    "pairs": "preferences:Pairs",
    "unpaired": "preferences:Unpaired",
    "prompts": "prompts:Prompts",
    "exchanges": "exchanges:Exchanges",
    "labelled": "tasks:Labelled",
    "seq2seq": "tasks:Seq2Seq",
    "retrieval": "retrieval:Retrieval",
    "image_text": "tasks:ImageText",
    "vision_chat": "vision_chat:VisionChat",
}
_STREAMED_KINDS = _KINDS | {"vision_chat": "vision_chat:StreamedChat"}
_TASK_KINDS = {
    TaskType.SEQUENCE_CLASSIFICATION: "labelled",
    TaskType.IMAGE_CLASSIFICATION: "labelled",
    TaskType.AUDIO_CLASSIFICATION: "labelled",
    TaskType.BASE_VISION: "labelled",
    TaskType.SEQUENCE_TO_SEQUENCE: "seq2seq",
    TaskType.SPEECH_SEQUENCE_TO_SEQUENCE: "seq2seq",
    TaskType.ZERO_SHOT_IMAGE_CLASSIFICATION: "image_text",
    TaskType.IMAGE_TEXT_TO_TEXT: "vision_chat",
    TaskType.VISION_LM: "vision_chat",
}


@dataclass(frozen=True)
class Data:
    train: Split
    eval: Split | None
    fingerprint: dict[str, Any]  # JSON that changes with the batches, but not with how a file is named or saved
    label_names: list[str] | None
    _report: str
    sources: list[Json] = field(default_factory=list)
    """For each of `fingerprint["content"]`: its name and, unless it is a stream, its rows, kept rows and examples."""
    stores: Sequence[Store] = field(default=(), repr=False, compare=False)
    """The examples of each training source, held-out ones included. A stream has none."""
    text_only: bool = False
    """Whether no training batch has an image, so that a model's tower is left as it is."""
    problem_type: str | None = None
    """Of a classifier, as transformers names it."""
    held_out: Sequence[tuple[Source, np.ndarray]] = field(default=(), repr=False, compare=False)
    """The rows of `eval`: each source, with their numbers in it."""

    def summary(self) -> str:
        """How many rows were kept, truncated, dropped and skipped."""
        return self._report


def data_kind(cfg: Settings | Json, task: TaskType | str) -> str:
    """The kind of batch that the config's method needs for a model of `task`."""
    settings = cfg if isinstance(cfg, Settings) else inspect_config(cfg).settings  # A mapping may be partial.
    return settings.trainer.batch_kind() or task_kind(TaskType(task))


def task_kind(task: TaskType) -> str:
    """The kind of batch for supervised training."""
    return _TASK_KINDS.get(task, "tokens")


def check_sources(cfg: Settings | Json) -> None:
    """Raise if a data file is missing, without reading any."""
    settings = load_settings(cfg)
    open_sources(settings)
    open_sources(settings, evaluation=True)


def make_kind(settings: Settings, tokenizer: Tokenizer, name: str, hf_config: Json) -> Kind:
    if name not in _KINDS:
        raise ValueError(f"{name!r} is not a kind of batch; the kinds are {', '.join(_KINDS)}")
    trainer = settings.trainer
    lengths = trainer.length_limits()
    rules = settings.mixture.rules or RULES
    limits = Limits(*lengths, trainer.assistant_only_loss, rules, trainer.method_traits.scores and rules > 1)
    place = (_STREAMED_KINDS if settings.mixture.streaming else _KINDS)[name]
    kind = pkgutil.resolve_name(f"{__package__}.kinds.{place}")(tokenizer, limits, hf_config)
    kind.configure(settings)
    return kind


@cache
def _code_digest() -> str:
    """No cache outlives the code that wrote it."""
    folders = Path(__file__).parent, Path(inspect.getfile(Tokenizer)).parent
    paths = [Path(inspect.getfile(detect_encoding)), *(path for one in folders for path in sorted(one.rglob("*.py")))]
    return digest([file_digest(path) for path in paths])


def _cache_root(settings: Settings) -> Path:
    return Path(settings.mixture.cache_dir or cache_folder() / "data").expanduser()


def load_store(settings: Settings, kind: Kind, source: Source) -> Store:
    """A source's examples, tokenized now unless the cache has them. Either way, it warns of what they lose."""
    mixture = settings.mixture
    root = _cache_root(settings)
    key = digest(
        [
            _code_digest(),
            source.digest(root / "digests"),
            source.folders if kind.reads_files else None,
            type(kind).__name__,
            asdict(kind.limits),
            kind.tokenizer.cache_key,
            kind.hf_config,
            kind.cache_key,
            mixture.skip_broken_rows,
        ]
    )

    built = False

    def build(folder: Path) -> None:
        nonlocal built
        built = True
        logger.info("Preparing %s.", source.name)
        write_store(folder, source.name, convert(kind, source, source.rows(), mixture.skip_broken_rows))

    store = Store(cached(root / key, build, is_current), source.name)
    counts = store.counts
    for message in () if built else store.said:
        warn_once(message)
    if not counts["rows"]:
        sliced = f" in the slice [{source.bounds[0] or ''}:{source.bounds[1] or ''}]" if any(source.bounds) else ""
        raise ValueError(f"{source.name} is empty: it has no rows{sliced}")
    if counts["skipped"] == counts["rows"]:
        raise ValueError(f"every row of {source.name} is broken; the first is {store.problems[0]}")
    if not counts["kept"]:
        reason = kind.all_dropped()
        raise ValueError(f"{source.name}: all {counts['dropped']} usable rows were dropped, since {reason}")
    for _, message in store.remarks.warnings(source.name):
        logger.warning("%s", message)
    return store


def _report(training: Sequence[Store], evaluation: Sequence[Store], held_out: int) -> str:
    def counted(stores: Sequence[Store]) -> str:
        counts = sum((store.counts for store in stores), Counter[str]())
        fates = ", ".join(f"{counts[fate]} {fate}" for fate in ("kept", "truncated", "dropped", "skipped"))
        pieces = f"; {counts['examples']} examples" if counts["examples"] != counts["kept"] else ""
        return f"{counts['rows']} rows: {fates}{pieces}"

    lines = [f"training data: {counted(training) if training else 'streamed, and counted as it is read'}"]
    lines += [f"held out: {held_out} examples"] if held_out else []
    lines += [f"evaluation data: {counted(evaluation)}"] if evaluation else []
    return "\n".join(lines + [f"skipped {problem}" for store in (*training, *evaluation) for problem in store.problems])


def _layout(settings: Settings, kind: Kind) -> Layout:
    mixture, trainer = settings.mixture, settings.trainer
    if mixture.pack_tokens and not (kind.packs or trainer.method_traits.packs):
        raise ValueError("mixture.pack_tokens: the rows of this method and model can't be packed; leave it unset")
    by_default = kind.packs and (kind.limits.rules > 2 or not kind.reads_files)
    kind.packed = pack = by_default if mixture.pack_tokens is None else mixture.pack_tokens and kind.packs
    return Layout(kind, pack, trainer.seed if trainer.shuffle_train_dataset else None)


def _notes(stores: Sequence[Store]) -> dict[str, set[Any]]:
    names = {name for store in stores for name in store.notes}
    return {name: {value for store in stores for value in store.notes.get(name, ())} for name in names}


def prepare_data(cfg: Settings | Json, tokenizer: Tokenizer, kind: str, hf_config: Json) -> Data:
    """Read, check and tokenize the config's data for batches of `kind`. `hf_config` is the model's config.json."""
    settings = load_settings(cfg)
    mixture, streaming = settings.mixture, settings.mixture.streaming
    layout = _layout(settings, make_kind(settings, tokenizer, kind, hf_config))
    sources = open_sources(settings)
    given = [source.inform.weight for source in sources]
    weights = [float(weight or 1) for weight in given] if len(given) > 1 and any(given) else None
    training = [] if streaming else [load_store(settings, layout.kind, source) for source in sources]
    apart = open_sources(settings, evaluation=True)
    evaluation = [load_store(settings, layout.kind, source) for source in apart]
    layout.kind.survey({} if streaming else _notes(training + evaluation))

    corpus = Corpus(training + evaluation, layout.kind)
    held, starts = np.ones(corpus.starts[-1], bool), corpus.starts[: len(training) + 1]
    rules = layout.kind.limits.rules
    held[: starts[-1]] = hold_out(training, mixture.eval_fraction, rules) if mixture.eval_fraction else False
    if weights and any(held[start:stop].all() for start, stop in pairwise(starts)):
        raise ValueError("mixture.eval_fraction holds out every row of a weighted source; use eval_files")

    train: Split
    if streaming:
        from easydel.trainers.data.batching.stream import StreamedSplit

        train = StreamedSplit(layout, sources, weights, mixture.skip_broken_rows)
        content = [digest([source.digest(_cache_root(settings) / "digests"), tokenizer.digest]) for source in sources]
    else:
        train, content = StoredSplit(layout, corpus, ~held, weights), [store.digest for store in training]
    counts = [{name: store.counts[name] for name in ("rows", "kept", "examples")} for store in training]
    fingerprint = {
        "content": content,
        "weights": weights,
        "eval_fraction": mixture.eval_fraction,
        "pack_tokens": layout.pack,
        "streaming": streaming,
        "max_length": layout.kind.max_length,
        "shuffle_seed": layout.seed,
        "labels": layout.kind.label_names and digest(layout.kind.label_names),
        **layout.kind.recorded,
    }
    if mixture.eval_fraction and rules > 1:  # Rows that are spelt otherwise may give the same examples.
        fingerprint["held_out"] = hashlib.sha256(held[: starts[-1]].data).hexdigest()[:32]
    stored = zip([*sources[: len(training)], *apart], training + evaluation, pairwise(corpus.starts), strict=True)
    return Data(
        train,
        StoredSplit(replace(layout, seed=None), corpus, held) if held.any() else None,
        fingerprint,
        layout.kind.label_names,
        "\n".join([_report(training, evaluation, int(held[: starts[-1]].sum())), *layout.kind.findings]),
        [{"name": source.name} | ({} if streaming else counts[index]) for index, source in enumerate(sources)],
        training,
        problem_type=layout.kind.problem_type,
        held_out=[(source, store.numbers[held[start:stop][store.opens]]) for source, store, (start, stop) in stored],
        text_only=rules > 2 and "pixel_values" not in _notes(training),
    )
