"""`easydel data`: shows what a config would train on."""

import argparse
import io
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import chain, groupby, islice
from typing import Any

import numpy as np

from easydel.infra.base_module.text import Tokenizer
from easydel.infra.elarge_model import Settings
from easydel.infra.elarge_model.cli import add_config_arguments, settings_from_arguments
from easydel.infra.factory import Registry
from easydel.infra.factory.inference import infer_task
from easydel.trainers.data.batching.convert import convert
from easydel.trainers.data.kinds.base import Example, Kind, ids_of, is_target
from easydel.trainers.data.prepare import check_sources, data_kind, load_store, make_kind, prepare_data
from easydel.trainers.data.sources.informs import open_sources
from easydel.trainers.data.tokenizer import load_tokenizer

_SHOWN, _STREAM_SAMPLE = 3, 1000
_BINS, _BAR = 8, 40
# Data must not be able to steer the terminal.
_VISIBLE = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("easydel data", description="Show examples with their targets, and count rows.")
    add_config_arguments(parser)
    parser.add_argument(
        "--limit", type=int, metavar="N", help=f"examples to print (default: {_SHOWN}; all with --json)"
    )
    parser.add_argument("--json", action="store_true", help="print only input_ids and loss_mask, a line per example")
    args = parser.parse_intermixed_args(argv)
    if args.limit is not None and args.limit < 0:
        parser.error("--limit must be 0 or more")

    settings = settings_from_arguments(args)
    check_sources(settings)
    tokenizer = load_tokenizer(settings.model, settings.loader, settings.mixture.rules)
    hf_config = tokenizer.model_config | settings.model.extra_kwargs
    # An empty registry, since a family would import JAX.
    name = data_kind(settings, settings.model.task or infer_task(hf_config, Registry()))
    kind = make_kind(settings, tokenizer, name, hf_config)
    if streaming := settings.mixture.streaming:
        examples = _streamed(settings, kind)
    else:
        stores = [load_store(settings, kind, source) for source in open_sources(settings)]
        examples = (store[index] for store in stores for index in range(len(store)))

    if args.json:
        for example in islice(examples, args.limit):
            print(json.dumps(_record(name, example)))
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    shown = _SHOWN if args.limit is None else args.limit
    sample = list(islice(examples, max(shown, _STREAM_SAMPLE * streaming)))
    for number, example in enumerate(sample[:shown], 1):
        _show(number, _record(name, example), tokenizer)
    if streaming:
        _histogram(Counter(max(len(example.first), len(example.second)) for example in sample))
        print(f"training data: streamed; these are the lengths of its first {len(sample)} examples")
    else:
        blocks = (block.max(axis=1).tolist() for store in stores for block in store.lengths())
        _histogram(Counter(chain.from_iterable(blocks)))
        print(prepare_data(settings, tokenizer, name, hf_config).summary())


def _streamed(settings: Settings, kind: Kind) -> Iterator[Example]:
    for source in open_sources(settings):
        kept = 0
        for outcome in convert(kind, source, source.rows(), settings.mixture.skip_broken_rows):
            kept += len(outcome.examples)
            yield from outcome.examples
        if not kept:
            raise ValueError(f"{source.name} has no row to train on")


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
    if example.media:
        record["media_bytes"] = [len(data) for data in example.media]
    return record | {name: example.extra[name] for name in ("label", "answer") if name in example.extra}


def _show(number: int, record: dict[str, Any], tokenizer: Tokenizer) -> None:
    start, end = ("\x1b[30;42m", "\x1b[0m") if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else ("«", "»")

    def highlighted(ids: list[int], mask: list[int]) -> str:
        text, position = "", 0
        for target, run in groupby(mask):
            # Decoding from one token earlier keeps the space that SentencePiece strips from the start of a text.
            lead, stop = max(position - 1, 0), position + len(list(run))
            before, piece = (tokenizer.decode(ids[lead:n], skip_special_tokens=False) for n in (position, stop))
            piece = piece.removeprefix(before).translate(_VISIBLE)
            text, position = text + (start + piece + end if target else piece), stop
        return text

    print(f"--- example {number}: {len(record['input_ids'])} tokens, {sum(record['loss_mask'])} targets ---")
    if record["input_ids"]:
        print(highlighted(record["input_ids"], record["loss_mask"]))
    if "rejected_input_ids" in record:
        print("rejected:", highlighted(record["rejected_input_ids"], record["rejected_loss_mask"]), sep="\n")
    if "labels" in record:
        print("labels:", highlighted(record["labels"], [1] * len(record["labels"])))
    for name in ("media_bytes", "label", "answer"):
        if name in record:
            print(f"{name}: {record[name]}".translate(_VISIBLE))


def _histogram(lengths: Counter[int]) -> None:
    if not (longest := max(lengths, default=0)):
        return
    tokens = sum(length * count for length, count in lengths.items())
    print(f"--- lengths in tokens: mean {tokens / lengths.total():.0f}, longest {longest}, total {tokens} ---")
    step = -(-longest // _BINS)
    counts = np.bincount([max(length - 1, 0) // step for length in lengths], list(lengths.values())).astype(int)
    for index, count in enumerate(counts):
        bar = "#" * -(-_BAR * count // counts.max())
        print(f"{index * step + 1:>7} to {(index + 1) * step:<7}{bar:<{_BAR}} {count}")
