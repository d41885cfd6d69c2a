"""lm-eval's model `easydel`. It reads, cuts and stops text as lm-eval's `hf` does."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, Self

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window, simple_parse_args_string
from tqdm import tqdm

from easydel.infra.elarge_model.problems import did_you_mean
from easydel.infra.etils.notices import warn_once

from ..cli import build_engine
from ..engine import eSurge
from ..loading import Opened, default_sampling, open_model
from ..outputs import Delta, RequestOutput
from ..params import SamplingParams
from ..parsers import Content, reply_format
from .generation import room_for_prompt, sampling_params
from .likelihood import Pair, Run, likelihoods

_AT_ONCE = 4096  # requests that are tokenized, answered and given to lm-eval's cache together
_ARGUMENTS = {
    "revision": "model.revision",
    "tokenizer": "model.tokenizer",
    "peft": "model.adapter",
    "dtype": "loader.dtype",
    "max_length": "esurge.max_model_len",
    "enable_thinking": "eval.enable_thinking",
}


class EasyDeLLM(LM):
    """The weights load when the first request comes. With `own_weights`, the loaded model is of no other use after."""

    def __init__(self, opened: Opened, own_weights: bool = True) -> None:
        super().__init__()
        self._opened, self._own_weights, self._tokenizer = opened, own_weights, opened.tokenizer
        self._thinking = opened.settings.eval.enable_thinking
        self._defaults = default_sampling(opened.tokenizer)

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: Any = None) -> Self:
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string))

    @classmethod
    def create_from_arg_obj(cls, arg_dict: Mapping[str, Any], additional_config: Any = None) -> Self:
        """From `--model_args`. lm-eval's batch size and device are not used: the engine batches, on JAX's devices."""
        keys = {_ARGUMENTS.get(key, key): value for key, value in arg_dict.items()}
        if not (name := keys.pop("pretrained", None)):
            raise ValueError("The model easydel needs pretrained=MODEL among its arguments.")
        if unknown := next((key for key in keys if "." not in key), None):
            cure = f"; it takes pretrained, {', '.join(_ARGUMENTS)}, and a config's keys as section.key"
            raise ValueError(
                f"The model easydel has no argument {unknown!r}{did_you_mean(unknown, _ARGUMENTS) or cure}"
            )
        overrides = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in keys.items()]
        return cls(open_model(str(name), overrides=overrides))

    @cached_property
    def engine(self) -> eSurge:
        return build_engine(self._opened, precompile=False, own_weights=self._own_weights)

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer.cache_key + str(self._thinking)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._tokenizer.template().source if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without `add_generation_prompt`, the last message is the start of the reply, and stays open."""
        kwargs = {} if self._thinking is None else {"enable_thinking": self._thinking}
        render = partial(self._tokenizer.template().with_kwargs(kwargs).render, prompt=add_generation_prompt)
        try:
            text = render(chat_history)
        except ValueError:
            text = render([message for message in chat_history if message["role"] != "system"])
            warn_once("The chat template refuses system messages, so they are left out, as lm-eval's hf model does.")
        if add_generation_prompt:
            return text
        begun = chat_history[-1]["content"]
        if (start := text.rfind(begun.strip())) < 0:
            raise ValueError("The chat template leaves out the start of the reply that the task gives.")
        return text[:start] + (begun.lstrip() if text.startswith(begun.lstrip(), start) else begun.strip())

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        return self._answer("loglikelihood", requests, self._continuations)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        return self._answer("loglikelihood_rolling", requests, self._documents)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        return self._answer("generate_until", requests, self._replies)

    def _answer(self, kind: str, requests: list[Instance], answer: Callable[[list[Any], int, Run], list[Any]]) -> Any:
        engine, answers = self.engine, []
        shape = "{l_bar}{bar}| {elapsed}<{remaining}"
        with tqdm(total=len(requests), desc=f"{len(requests):,} {kind} requests", bar_format=shape) as bar:
            for first in range(0, len(requests), _AT_ONCE):
                part = [request.args for request in requests[first : first + _AT_ONCE]]
                answers += answer(part, first, partial(_run, engine, bar, len(part)))
                for args, one in zip(part, answers[first:], strict=True):
                    self.cache_hook.add_partial(kind, args, one)
        return answers

    def _continuations(self, requests: list[Any], first: int, run: Run) -> list[tuple[float, bool]]:
        # Spaces that end a context belong to the word after them.
        contexts = self._encode([context.rstrip() for context, _ in requests])
        wholes = self._encode([context + continuation for context, continuation in requests])
        pairs, limit = [], self.engine.max_model_len
        for (text, ending), context, whole in zip(requests, contexts, wholes, strict=True):
            if not (text and context):
                bare = self._tokenizer.backend.encode(text + ending, add_special_tokens=False).ids
                context, whole = [self._start], bare if bare[:1] == [self._start] else [self._start, *bare]
            if not 0 < len(continuation := whole[len(context) :]) <= limit:
                raise ValueError(
                    f"The continuation {ending[:60]!r} has {len(continuation)} tokens of its own, and needs from 1 to "
                    f"esurge.max_model_len, which is {limit}."
                )
            if len(whole) > limit + 1:
                _warn_of_cuts(limit)
            pairs.append((context, continuation))
        return likelihoods(pairs, limit, run)

    def _documents(self, requests: list[Any], first: int, run: Run) -> list[float]:
        limit = self.engine.max_model_len
        windows: list[list[Pair]] = [
            [make_disjoint_window(window) for window in get_rolling_token_windows(ids, self._start, limit, 1)]
            for ids in self._encode([text for (text,) in requests])
        ]
        scores = iter(likelihoods([window for some in windows for window in some], limit, run))
        return [sum((score for score, _ in islice(scores, len(some))), 0.0) for some in windows]

    def _replies(self, requests: list[Any], first: int, run: Run) -> list[str]:
        limit, prompts, params = self.engine.max_model_len, [], []
        asked = [sampling_params(kwargs, self._defaults) for _, kwargs in requests]
        for index, (ids, one) in enumerate(
            zip(self._encode([text for text, _ in requests]), asked, strict=True), first
        ):
            if len(ids) > (room := room_for_prompt(one, limit)):
                _warn_of_cuts(limit)
            prompts.append(ids[-room:] or [self._start])
            # Repeats of one question must differ, and reasoning may well hold a stop string.
            params.append(replace(one, seed=(one.seed or 0) + index, stop=() if self._thinking else one.stop))
        return [
            postprocess_generated_text(self._text(text, result), list(one.stops), None)
            for (text, _), one, result in zip(requests, asked, run(prompts, params), strict=True)
        ]

    def _text(self, prompt: str, result: RequestOutput) -> str:
        reply = result.outputs[0]
        if not self._thinking:
            return self._tokenizer.decode(reply.token_ids)
        parser = self._format.parser(prompt)
        text = reply.text if self._format.special_tokens else self._tokenizer.decode(reply.token_ids)
        return "".join(piece.text for piece in parser.feed(text) + parser.finish() if isinstance(piece, Content))

    @cached_property
    def _format(self) -> Any:
        return reply_format(self._tokenizer)

    @cached_property
    def _start(self) -> int:
        """What a text with no context follows."""
        if not (ids := self._tokenizer.bos or self._tokenizer.eos):
            raise ValueError("This task scores text with no context, and the tokenizer has no BOS or EOS to put first.")
        return ids[0]

    def _encode(self, texts: list[str]) -> list[Sequence[int]]:
        """With what the tokenizer adds, unless a chat template has begun the text with BOS."""
        tokenizer, distinct = self._tokenizer, list(dict.fromkeys(texts))
        (before, after), found = tokenizer.affixes, {}
        for text, one in zip(
            distinct, tokenizer.backend.encode_batch_fast(distinct, add_special_tokens=False), strict=True
        ):
            ids = one.ids
            found[text] = ids if tokenizer.bos and tuple(ids[:1]) == tokenizer.bos else [*before, *ids, *after]
        return [found[text] for text in texts]


def _run(
    engine: eSurge, bar: tqdm, requests: int, prompts: Sequence[Sequence[int]], params: list[SamplingParams]
) -> list[RequestOutput]:
    def advance(delta: Delta) -> None:
        if delta.finish_reason:
            bar.update(min(requests / len(prompts), bar.total - bar.n))  # Rounding may carry it past the end.

    results = engine.generate(prompts, params, advance)
    if error := next((result.error for result in results if result.error), None):
        raise FloatingPointError(error)
    return results


def _warn_of_cuts(limit: int) -> None:
    warn_once(f"Some prompts don't fit the context of {limit} tokens, and lose their start. See esurge.max_model_len.")
