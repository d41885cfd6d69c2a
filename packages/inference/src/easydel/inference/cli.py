"""`easydel serve` and `easydel chat`. Each reads its arguments before it imports anything heavy."""

import argparse
import json
import logging
import os
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from easydel.infra.elarge_model import build_model, find_model
from easydel.infra.elarge_model.schema.keys import declared
from easydel.infra.elarge_model.schema.sections import ServeSettings
from easydel.infra.etils.terminal import Parser
from easydel.infra.factory import TaskType

from .params import SamplingParams

if TYPE_CHECKING:
    from .engine import eSurge
    from .loading import Opened

logger = logging.getLogger(__name__)

_SERVER_OPTIONS = {
    "host": (str, "HOST"),
    "port": (int, "N"),
    "served_model_name": (str, "NAME"),
    "max_queue": (int, "N"),
}
_SAMPLING = ("temperature", "top_k", "top_p", "repetition_penalty")


def serve(argv: list[str]) -> int:
    """Serves a model through OpenAI's API, until Ctrl-C or SIGTERM."""
    parser = Parser("easydel serve", description=serve.__doc__)
    add_model_arguments(parser, overrides=True)
    for name, (kind, metavar) in _SERVER_OPTIONS.items():
        key = declared(ServeSettings)[name].key
        meaning = key.doc if key.default is None else f"{key.doc} Default: {key.default}."
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=meaning)
    parser.add_argument("--api-key", metavar="KEY", help="What clients must send. Unset: EASYDEL_API_KEY.")
    args = parser.parse_intermixed_args(argv)
    options = {name: value for name in _SERVER_OPTIONS if (value := getattr(args, name)) is not None}
    check_can_serve(ServeSettings(), args.api_key)

    from .loading import open_model

    overrides = [*args.overrides, f"serve={json.dumps(options, ensure_ascii=False)}"]
    return serve_opened(open_model(args.model, adapter=args.adapter, overrides=overrides), args.model, args.api_key)


def check_can_serve(settings: ServeSettings, api_key: str | None = None) -> str | None:
    """What `easydel run` must know before it trains. Gives the API key, if there is one."""
    if missing := [name for name in ("fastapi", "prometheus_client", "uvicorn") if find_spec(name) is None]:
        raise ImportError(f"The server needs {', '.join(missing)}: pip install 'easydel-inference[serve]'")
    key = os.environ.get("EASYDEL_API_KEY") if api_key is None else api_key
    # An empty one is most likely a variable that wasn't set, and must not leave the server open.
    if key is not None and not (key and all("!" <= character <= "~" for character in key)):
        source = "EASYDEL_API_KEY" if api_key is None else "--api-key"
        raise ValueError(f"{source} must be one or more ASCII letters, digits or signs, with no space")
    if settings.require_api_key and key is None:
        raise ValueError("serve.require_api_key is set, and there is no key: set EASYDEL_API_KEY")
    return key


def serve_opened(opened: "Opened", name: str, api_key: str | None = None) -> int:
    """Serves as the `serve` settings say, and gives the exit status. Those may rename the model."""
    settings = opened.settings.serve
    api_key = check_can_serve(settings, api_key)

    from . import server
    from .loading import default_sampling

    return server.serve(
        lambda: build_engine(opened),
        name=settings.served_model_name or name,
        host=settings.host,
        port=settings.port,
        api_key=api_key,
        max_queue=settings.max_queue,
        defaults=default_sampling(opened.tokenizer),
    )


def chat(argv: list[str]) -> int:
    """Talks with a model, a message to a line. Ctrl-C stops a reply, /reset starts afresh, and Ctrl-D ends."""
    parser = Parser("easydel chat", description=chat.__doc__)
    add_model_arguments(parser, overrides=True)
    add_reply_arguments(parser, max_new_tokens=None)
    args = parser.parse_intermixed_args(argv)
    given: dict[str, Any] = {name: value for name in _SAMPLING if (value := getattr(args, name)) is not None}
    if args.max_new_tokens is not None and args.max_new_tokens < 1:
        parser.error("--max-new-tokens must be at least 1")
    SamplingParams(max_tokens=args.max_new_tokens, **given)

    from .conversation import Conversation, talk
    from .loading import default_sampling, open_model

    opened = open_model(args.model, adapter=args.adapter, overrides=["esurge.max_num_seqs=1", *args.overrides])
    sampling = default_sampling(opened.tokenizer) if args.use_model_defaults else {"temperature": 0.0}
    if given.keys() & {"top_k", "top_p"}:  # A filter asks for sampling.
        sampling["temperature"] = sampling.get("temperature") or 1.0
    params = SamplingParams(max_tokens=args.max_new_tokens, seed=args.seed, **sampling | given)
    return talk(Conversation(opened.tokenizer, args.system), build_engine(opened), params)


def build_engine(opened: "Opened", *, precompile: bool = True, own_weights: bool = True) -> "eSurge":
    """Loads the weights, and makes an engine with the `esurge` settings."""
    from .engine import eSurge

    if find_model(opened.settings)[0] is TaskType.SPEECH_SEQUENCE_TO_SEQUENCE:
        raise ValueError(f"{opened.settings.model.name_or_path} needs audio, which no request has. Use it from Python.")
    esurge = opened.settings.esurge
    if esurge.max_model_len:
        positions = getattr(build_model(opened.settings, abstract=True, adapter=None), "max_positions", None)
        if positions and esurge.max_model_len > positions:
            raise ValueError(f"esurge.max_model_len is {esurge.max_model_len}, but the model has {positions} positions")
    opened.tokenizer.encode("")  # Its file is read on first use, and may be missing or damaged.
    logger.info("Loading %s.", opened.settings.model.name_or_path)
    model = opened.load()
    _warn_of_nameless_tokens(opened, model)
    if precompile:
        logger.info("Compiling the engine. The first start takes half a minute or more; later ones are quicker.")
    return eSurge(model, tokenizer=opened.tokenizer, own_weights=own_weights, precompile=precompile, **esurge.to_dict())


def _warn_of_nameless_tokens(opened: "Opened", model: Any) -> None:
    """A base's spare rows are usual. Those that an adapter adds were most likely trained."""
    section, config = opened.settings.model, opened.tokenizer.model_config
    if section.adapter and not section.tokenizer and (base := (config.get("text_config") or config).get("vocab_size")):
        new = model.config.vocab_size - max(base, opened.tokenizer.backend.get_vocab_size())
        if new > 0:
            cure = "Name the one that it was trained with in model.tokenizer"
            logger.warning("%s has %d tokens that the tokenizer lacks. %s.", section.adapter, new, cure)


def add_model_arguments(parser: argparse.ArgumentParser, overrides: bool) -> None:
    """What `open_model` takes. With `overrides`, parse with `parse_intermixed_args`."""
    parser.add_argument("model", metavar="MODEL", help="a Hub id, or the folder of a model, an adapter or a run")
    if overrides:
        examples = "such as esurge.max_model_len=4096, loader.dtype=bf16 or quantization.model=nf4"
        parser.add_argument("overrides", nargs="*", default=[], metavar="section.key=value", help=examples)
    parser.add_argument("--adapter", metavar="FOLDER", help="a PEFT LoRA folder to load on top")


def add_reply_arguments(parser: argparse.ArgumentParser, max_new_tokens: int | None) -> None:
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    limit = f"of a reply (default: {max_new_tokens or 'as many as fit'})"
    parser.add_argument("--max-new-tokens", type=int, default=max_new_tokens, metavar="N", help=limit)
    parser.add_argument("--temperature", type=float, help="0 is greedy")
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--repetition-penalty", type=float)
    parser.add_argument(
        "--no-model-defaults", dest="use_model_defaults", action="store_false", help="ignore its generation config"
    )
    parser.add_argument("--seed", type=int, default=0)
