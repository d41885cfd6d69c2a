"""The engine, as its users see it."""

import contextlib
import logging
import os
import queue
import secrets
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np

from easydel.infra.base_module import GenerativeModule
from easydel.infra.base_module.generation.sampling import id_list
from easydel.infra.base_module.text import Tokenizer

from .grammar import Grammars
from .layout import Layout
from .loop import Loop
from .outputs import Delta, RequestOutput, Stats
from .paged_runner import PagedRunner, can_page
from .params import Prompt, SamplingParams
from .programs import Programs
from .prompts import Prompts
from .requests import Listener, Request, Sample
from .sampler import Sampler
from .slot_runner import SlotRunner
from .text import TextStream
from .weights import Weights

logger = logging.getLogger(__name__)

AnyPrompt = str | Sequence[int] | Prompt
Settings = SamplingParams | Sequence[SamplingParams] | None
LONGEST_DEFAULT = 8192


class eSurge:
    """Generates for many requests at once. docs/inference.md describes the keywords.

    It reads a loaded model's own arrays. With `own_weights` it may rearrange them, and the model is of no use after.
    Without `precompile`, a program is compiled when a request first needs it, which suits a job with no one waiting.
    All methods may be called from any thread.
    """

    _trains = False  # See `TrainingEngine`.

    def __init__(
        self,
        model: GenerativeModule | str | os.PathLike[str],
        *,
        tokenizer: Tokenizer | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int = 32,
        max_num_batched_tokens: int | None = None,
        page_size: int = 128,
        hbm_utilization: float = 0.8,
        enable_prefix_caching: bool = True,
        num_pages: int | None = None,
        own_weights: bool = False,
        precompile: bool = True,
    ) -> None:
        sizes = {"max_model_len": max_model_len, "max_num_batched_tokens": max_num_batched_tokens}
        _check_settings(hbm_utilization, **sizes, max_num_seqs=max_num_seqs, page_size=page_size, num_pages=num_pages)
        if isinstance(model, str | os.PathLike):
            from .loading import open_model

            opened = open_model(os.fspath(model))
            model, tokenizer, own_weights = opened.load(), tokenizer or opened.tokenizer, True
        if not isinstance(model, GenerativeModule):
            raise ValueError(f"A {type(model).__name__} writes no text.")
        if model.mesh and model.mesh.is_multi_process and not self._trains:
            raise ValueError("The engine runs in one process, and this model's mesh spans several.")
        self.tokenizer = _if_it_reads_text(tokenizer or model.load_tokenizer())
        self.max_model_len, self.max_num_seqs = _context_length(model, max_model_len), max_num_seqs
        weights, self._vocabulary = Weights(model, own_weights), model.config.vocab_size
        tile, budget = (16, 512) if model.runtime.on_cpu else (64, 2048)
        budget = max_num_batched_tokens or min(budget, self.max_model_len * max_num_seqs)
        tile = min(tile, budget)
        layout = Layout(self.max_model_len, max_num_seqs, page_size, tile, budget // tile, enable_prefix_caching)
        programs = Programs(weights.model.runtime)
        self._runner: PagedRunner | SlotRunner
        if can_page(weights.model):
            self._runner = PagedRunner(weights, layout, programs, hbm_utilization, num_pages)
        else:
            self._runner = SlotRunner(weights, layout, programs, hbm_utilization)
        saved = {} if self._trains else model.generation_config.to_dict()
        self._loop = Loop(self._runner, Sampler(self._vocabulary, saved, self._runner.layout, programs))
        ends = id_list(saved.get("eos_token_id"))
        self._stop_ids = list(dict.fromkeys(ends + (self.tokenizer.stop_ids if self.tokenizer else [])))
        self._grammars = Grammars(self.tokenizer, self._vocabulary, self._stop_ids)
        if precompile:
            programs.compile()
        self._runner.allocate()

    @property
    def model(self) -> GenerativeModule:
        return self._runner.weights.model

    @property
    def failure(self) -> Exception | None:
        """What a step raised. The engine then takes no more requests."""
        return self._loop.failure

    def generate(
        self, prompts: str | Prompt | Sequence[AnyPrompt], params: Settings = None, listener: Listener | None = None
    ) -> list[RequestOutput]:
        """Continues each prompt: text as it stands, ids or a `Prompt`. `params` is one for all, or one for each."""
        single = isinstance(prompts, str | Prompt) or (len(prompts) and isinstance(prompts[0], Integral))
        each: Any = [prompts] if single else prompts
        settings = params if isinstance(params, Sequence) else [params] * len(each)
        if len(settings) != len(each):
            raise ValueError(f"There are {len(each)} prompts, but {len(settings)} SamplingParams.")
        made = [self._prepare(prompt, one, listener) for prompt, one in zip(each, settings, strict=True)]
        try:
            self._loop.add([sample for _, samples in made for sample in samples])
            results = [request.result() for request, _ in made]
        finally:
            for request, _ in made:
                request.cancel()
        self._raise_failure()
        return results

    def chat(
        self,
        messages: Sequence[Any],
        params: Settings = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Replies to one chat, or to each of several, through the model's template."""
        chats: Any = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        return self.generate([self._chats.encode(chat, tools, chat_template_kwargs).prompt for chat in chats], params)

    def stream(self, prompt: AnyPrompt, params: SamplingParams | None = None) -> Iterator[Delta]:
        """Yields each token's `Delta` as it is drawn. Closing the iterator cancels the request."""
        deltas: queue.SimpleQueue[Delta] = queue.SimpleQueue()
        request, samples = self._prepare(prompt, params, deltas.put)

        def follow() -> Iterator[Delta]:
            try:
                self._loop.add(samples)
                unfinished = len(samples)
                while unfinished:
                    yield (delta := deltas.get())
                    unfinished -= delta.finish_reason is not None
            finally:
                request.cancel()
            self._raise_failure()

        return follow()

    def submit(
        self, prompt: AnyPrompt, params: SamplingParams | None = None, listener: Listener | None = None
    ) -> Request:
        """Starts a request and returns at once. `listener` is given each `Delta`, on the engine's thread."""
        request, samples = self._prepare(prompt, params, listener)
        self._loop.add(samples)
        return request

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Leaving it aborts the requests that are left."""
        try:
            yield
        finally:
            self._loop.abort()

    def update_weights(self, model: GenerativeModule) -> None:
        """Waits for all requests, then reads `model`'s arrays: the same model, trained further. Nothing compiles."""
        weights, old = Weights(model), self._runner.weights
        shapes = [[(array.shape, array.dtype) for array in one.arrays] for one in (weights, old)]
        if weights.structure != old.structure or shapes[0] != shapes[1]:
            raise ValueError(
                "update_weights takes the model that the engine was given, with other values. "
                "The engine must be made from a loaded model, without own_weights."
            )
        with self._loop.idle():
            self._runner.weights = weights
            for pool in self._loop.scheduler.pools:
                pool.forget_all()

    def stats(self) -> Stats:
        return self._loop.stats()

    @cached_property
    def _chats(self) -> Prompts:
        return Prompts(self._tokenizer_for("A chat"))

    def _tokenizer_for(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{what} needs a tokenizer, and the model has none. Pass one to eSurge.")
        return self.tokenizer

    def _raise_failure(self) -> None:
        if self.failure:
            raise RuntimeError(f"The engine has failed: {self.failure}") from self.failure

    def _prepare(
        self, prompt: AnyPrompt, params: SamplingParams | None, listener: Listener | None
    ) -> tuple[Request, list[Sample]]:
        params = params or SamplingParams()
        given, inputs = (prompt.ids, prompt.inputs) if isinstance(prompt, Prompt) else (prompt, {})
        ids = self._ids(given)
        room = self.max_model_len - len(ids)
        limit = max(room, 1) if params.max_tokens is None else params.max_tokens
        only_scored = limit == 0 and params.prompt_logprobs is not None and not inputs  # Its last token is never read.
        if limit > room + only_scored:
            raise ValueError(
                f"A prompt of {len(ids)} tokens and {limit} new ones don't fit the context of {self.max_model_len}. "
                "Shorten the prompt, lower max_tokens or raise esurge.max_model_len."
            )
        self._check_ids(params.logit_bias, "logit_bias")
        self._check_ids(params.last_token_alternatives, "last_token_alternatives")
        if len(params.last_token_alternatives) and params.prompt_logprobs_from >= len(ids):
            raise ValueError(
                f"last_token_alternatives needs the prompt's last token to be scored, but its place is {len(ids) - 1} "
                f"and prompt_logprobs_from is {params.prompt_logprobs_from}."
            )
        if params.stops:
            self._tokenizer_for("A stop string")
        matcher = None if params.json_schema is None else self._grammars.matcher(params.json_schema)
        with self._loop.device if inputs and self.model.mesh else contextlib.nullcontext():
            request = Request(ids, self._runner.context(Prompt(ids, inputs), params), params, listener)
        seed = secrets.randbits(64) if params.seed is None else int(params.seed) % 2**64
        stop_ids = {*params.stop_token_ids, *(() if params.ignore_eos else self._stop_ids)}
        before = ids if self._runner.layout.continues_prompt else []

        def sample(index: int) -> Sample:
            reader = self.tokenizer if params.detokenize else None
            text = TextStream(reader, before, params.stops, not params.skip_special_tokens)
            return Sample(request, index, seed, limit, stop_ids, text, matcher and matcher.deep_copy())

        return request, [sample(index) for index in range(params.n)]

    def _ids(self, prompt: str | Sequence[int]) -> list[int]:
        if isinstance(prompt, str):
            prompt.encode()  # A lone surrogate is a ValueError here, and a TypeError in the tokenizer.
            prompt = self._tokenizer_for("A prompt of text").encode(prompt)
        ids = np.asarray(prompt)
        if not ids.size:
            raise ValueError("The prompt is empty.")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise ValueError(f"A prompt is text or a list of token ids, not {ids.dtype} of shape {ids.shape}.")
        self._check_ids([ids.min(), ids.max()], "The prompt")
        return ids.tolist()

    def _check_ids(self, ids: Any, where: str) -> None:
        if outside := [token for token in ids if not 0 <= token < self._vocabulary]:
            raise ValueError(f"{where} has the token {outside[0]}, outside the vocabulary of {self._vocabulary}.")


def _check_settings(hbm_utilization: float, **sizes: Any) -> None:
    for name, value in sizes.items():
        required = name in ("max_num_seqs", "page_size")
        if (required or value is not None) and not (isinstance(value, int | np.integer) and value >= 1):
            raise ValueError(f"{name} must be an integer of at least 1, not {value!r}")
    if sizes["page_size"] & (sizes["page_size"] - 1):
        raise ValueError(f"page_size must be a power of two, not {sizes['page_size']}")
    if not (isinstance(hbm_utilization, Real) and 0 < hbm_utilization <= 1):
        raise ValueError(f"hbm_utilization must be above 0 and at most 1, not {hbm_utilization!r}")


def _if_it_reads_text(tokenizer: Tokenizer | None) -> Tokenizer | None:
    """A folder without a vocabulary has a `Tokenizer` too."""
    try:
        return tokenizer if tokenizer and tokenizer.backend else None
    except FileNotFoundError:
        return None


def _context_length(model: GenerativeModule, asked: int | None) -> int:
    config = getattr(model.config, "text_config", model.config)
    trained = model.max_positions or getattr(config, "max_position_embeddings", getattr(config, "n_positions", 512))
    if asked and asked > trained:
        if model.max_positions:
            raise ValueError(f"max_model_len is {asked}, but the model has only {trained} positions")
        logger.warning("max_model_len is %d, but the model was made for %d positions.", asked, trained)
    return asked or min(trained, LONGEST_DEFAULT)
