"""`easydel data`: shows what a config would train on."""

import io
import json
import logging
import os
import sys
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain, groupby, islice
from typing import Any

import numpy as np

from easydel.inference.host.tokenizer import load_tokenizer
from easydel.infra.base_module.text import Tokenizer
from easydel.infra.elarge_model import Settings
from easydel.infra.elarge_model.cli import add_config_arguments, settings_from_arguments
from easydel.infra.elarge_model.methods.grpo import PolicySettings
from easydel.infra.elarge_model.schema.rules import task_mismatch
from easydel.infra.etils.terminal import Parser, printable, say
from easydel.infra.factory import TaskType, registry
from easydel.infra.factory.hub import Json
from easydel.infra.factory.inference import infer_task
from easydel.trainers.data.batching.convert import Outcome, convert
from easydel.trainers.data.batching.generations import Generations
from easydel.trainers.data.batching.remarks import Remarks
from easydel.trainers.data.kinds.base import Example, Kind, ids_of, is_target
from easydel.trainers.data.length import run_length
from easydel.trainers.data.prepare import check_sources, data_kind, load_store, make_kind, prepare_data
from easydel.trainers.data.sources.informs import open_sources

logger = logging.getLogger(__name__)

_SHOWN, _STREAM_SAMPLE = 3, 1000
_BINS, _BAR = 8, 40


def main(argv: list[str]) -> None:
    parser = Parser("easydel data", description="Show examples with their targets, and count rows.")
    add_config_arguments(parser)
    parser.add_argument(
        "--limit", type=int, metavar="N", help=f"examples to print (default: {_SHOWN}; all with --json or --only)"
    )
    parser.add_argument("--json", action="store_true", help="print only input_ids and loss_mask, a line per example")
    parser.add_argument(
        "--only", choices=("dropped", "truncated", "skipped"), help="print those rows, each with its place and cause"
    )
    args = parser.parse_intermixed_args(argv)
    if args.limit is not None and args.limit < 0:
        parser.error("--limit must be 0 or more")

    settings = settings_from_arguments(args)
    check_sources(settings)
    tokenizer = load_tokenizer(settings.model, settings.loader, settings.mixture.rules)
    hf_config = tokenizer.model_config | settings.model.extra_kwargs
    if settings.model.adapter:  # It may have grown the vocabulary. Finding that out imports JAX.
        from easydel.trainers.step.models import find_models

        hf_config = find_models(settings)[1]
    name = _kind_trained(settings, hf_config)
    kind = make_kind(settings, tokenizer, name, hf_config)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if args.only:
        _show_lost(islice(_lost(settings, kind, name, args.only), args.limit), args.only, tokenizer, args.json)
    elif args.json:
        with closing(_examples(settings, kind)) as examples:
            for example in islice(examples, args.limit):
                say(json.dumps(_record(name, example)))
    else:
        _overview(settings, kind, name, _SHOWN if args.limit is None else args.limit)


def _kind_trained(settings: Settings, hf_config: Json) -> str:
    """As `train` finds it. That imports JAX only for a plug-in's method, or if config.json names no head."""
    task = TaskType(settings.model.task or infer_task(hf_config, registry))
    if why := task_mismatch(settings, "model", task.value):
        raise ValueError(f"model.name_or_path: {why}, which its config.json shows; set model.task")
    if settings.trainer.method_traits.method.startswith("easydel.trainers."):
        return data_kind(settings, task)
    from easydel.trainers.methods import find_method

    return find_method(settings, task).kind


def _overview(settings: Settings, kind: Kind, name: str, shown: int) -> None:
    blocks: Iterable[np.ndarray]
    if settings.mixture.streaming:
        with closing(_examples(settings, kind)) as examples:
            sample = list(islice(examples, max(shown, _STREAM_SAMPLE)))
        blocks = [np.array([(len(example.first), len(example.second)) for example in sample])]
        counts = [f"training data: streamed; these are the lengths of its first {len(sample)} examples"]
    else:
        data = prepare_data(settings, kind.tokenizer, name, kind.hf_config)
        if isinstance(trainer := settings.trainer, PolicySettings):
            data = replace(data, train=Generations(data.train, trainer.generation_size(), trainer.num_iterations))
        sample = list(islice((store[index] for store in data.stores for index in range(len(store))), shown))
        blocks = (block for store in data.stores for block in store.lengths())
        counts = [run_length(settings, data).summary, data.summary()]
    for number, example in enumerate(sample[:shown], 1):
        _show(f"example {number}", _record(name, example), kind.tokenizer)
    length: Any = np.sum if name == "unpaired" else np.max  # Its two sequences are a prompt and its completion.
    _histogram(Counter(chain.from_iterable(length(block, axis=1).tolist() for block in blocks)))
    say("\n".join(counts))


def _examples(settings: Settings, kind: Kind) -> Generator[Example, None, None]:
    """In file order. A stream's warnings come once it has ended or is closed."""
    sources = open_sources(settings)
    if not settings.mixture.streaming:
        for store in [load_store(settings, kind, source) for source in sources]:
            yield from (store[index] for index in range(len(store)))
        return
    for source in sources:
        kept, remarks = 0, Remarks()
        try:
            for outcome in convert(kind, source, source.rows(), settings.mixture.skip_broken_rows):
                kept += len(outcome.examples)
                remarks.add(outcome.where, outcome.remarks)
                yield from outcome.examples
        finally:
            for _, message in remarks.warnings(source.name, whole=False):
                logger.warning("%s", message)
        if not kept:
            raise ValueError(f"{source.name} has no row to train on")


def _lost(settings: Settings, kind: Kind, name: str, fate: str) -> Iterator[Json]:
    """The rows of that fate, evaluation rows too. No store has them, so the sources are read again."""
    for source in (*open_sources(settings), *open_sources(settings, evaluation=True)):
        for outcome in convert(kind, source, source.rows(), settings.mixture.skip_broken_rows or fate == "skipped"):
            if outcome.problem and fate == "skipped":
                yield {"row": outcome.where, "cause": outcome.problem.removeprefix(f"{outcome.where}: ")}
            for remark in (remark for remark in outcome.remarks if remark.topic == fate):
                place = {"row": outcome.where, "cause": remark.detail, "tokens": remark.length}
                cut = [_record(name, example) for example in outcome.examples if example.truncated]
                yield from (place | record for record in cut or [_whole(name, outcome)])


def _whole(kind: str, outcome: Outcome) -> Json:
    """A dropped row, as if there were no limit."""
    example, tokens = outcome.draft.example, outcome.tokens
    if kind == "seq2seq":
        return _record(kind, example._replace(second=tokens[-1]))
    if kind == "retrieval":
        return _record("tokens", Example(tokens[0]))
    if len(tokens) == 2:
        return _record("pairs", Example(tokens[0], tokens[1]))
    return _record("tokens", Example(tokens[0]) if tokens else example)


def _show_lost(records: Iterator[Json], fate: str, tokenizer: Tokenizer, as_json: bool) -> None:
    count = 0
    for record in records:
        count += 1
        if as_json:
            say(json.dumps(record))
        elif fate == "skipped":
            say(f"{record['row']}: {record['cause']}")
        else:
            _show(record["row"], record, tokenizer)
            say(f"This row has {record['tokens']} tokens. Such rows are {fate}, since {record['cause']}.")
    if not as_json:
        say(f"{count} {fate} shown")


def _record(kind: str, example: Example) -> dict[str, Any]:
    def sequence(tokens: np.ndarray, prefix: str = "") -> dict[str, Any]:
        mask = is_target(tokens).astype(int)
        mask[:1] = 0  # Nothing comes before it to predict it from.
        return {f"{prefix}input_ids": ids_of(tokens).tolist(), f"{prefix}loss_mask": mask.tolist()}

    record = sequence(np.concatenate(example[:2]) if kind == "unpaired" else example.first)
    if kind == "pairs":
        record |= sequence(example.second, "rejected_")
    if kind == "seq2seq":
        record["labels"] = ids_of(example.second).tolist()
    if kind == "retrieval":
        from easydel.trainers.data.kinds.retrieval import documents_of

        positive, *negatives = (ids_of(tokens).tolist() for tokens in documents_of(example))
        return record | {"positive_input_ids": positive, "negative_input_ids": negatives}
    if example.media:
        record["media_bytes"] = [len(data) for data in example.media]
    return record | {name: example.extra[name] for name in ("label", "answer") if name in example.extra}


def _show(title: str, record: dict[str, Any], tokenizer: Tokenizer) -> None:
    start, end = ("\x1b[30;42m", "\x1b[0m") if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else ("«", "»")

    def highlight(ids: list[int], mask: list[int]) -> None:
        text, position = "", 0
        for target, run in groupby(mask):
            # Decoding from one token earlier keeps the space that SentencePiece strips from the start of a text.
            lead, stop = max(position - 1, 0), position + len(list(run))
            before, piece = (tokenizer.decode(ids[lead:n], skip_special_tokens=False) for n in (position, stop))
            piece = printable(piece.removeprefix(before))
            text, position = text + (start + piece + end if target else piece), stop
        sys.stdout.write(text + "\n")  # Its pieces are escaped, and `say` would escape the colours too.

    say(f"--- {title}: {len(record['input_ids'])} tokens, {sum(record['loss_mask'])} targets ---")
    if record["input_ids"]:
        highlight(record["input_ids"], record["loss_mask"])
    if "rejected_input_ids" in record:
        say("rejected:")
        highlight(record["rejected_input_ids"], record["rejected_loss_mask"])
    if "positive_input_ids" in record:
        for number, ids in enumerate([record["positive_input_ids"], *record["negative_input_ids"]]):
            say("negative:" if number else "positive:", end=" ")
            highlight(ids, [0] * len(ids))
    if "labels" in record:
        say("labels:", end=" ")
        highlight(record["labels"], [1] * len(record["labels"]))
    for name in ("media_bytes", "label", "answer"):
        if name in record:
            say(f"{name}: {record[name]}")


def _histogram(lengths: Counter[int]) -> None:
    if not (longest := max(lengths, default=0)):
        return
    tokens = sum(length * count for length, count in lengths.items())
    say(f"--- lengths in tokens: mean {tokens / lengths.total():.0f}, longest {longest}, total {tokens} ---")
    step = -(-longest // _BINS)
    counts = np.bincount([max(length - 1, 0) // step for length in lengths], list(lengths.values())).astype(int)
    for index, count in enumerate(counts):
        bar = "#" * -(-_BAR * count // counts.max())
        say(f"{index * step + 1:>7} to {(index + 1) * step:<7}{bar:<{_BAR}} {count}")
