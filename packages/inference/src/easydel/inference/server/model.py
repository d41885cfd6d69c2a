"""The served model, and the rules that both kinds of request share."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..params import SamplingParams
from ..parsers import reply_format
from ..prompts import Prompts
from .errors import ApiError
from .limits import MAX_CHARACTERS_A_TOKEN
from .spelling import Spelling

if TYPE_CHECKING:
    from ..engine import eSurge


class Model:
    def __init__(self, engine: "eSurge", name: str, defaults: Mapping[str, Any]):
        if engine.tokenizer is None:
            raise ValueError("serving needs an engine with a tokenizer")
        self.engine, self.name, self.defaults, self.tokenizer = engine, name, defaults, engine.tokenizer
        self.prompts, self.format = Prompts(self.tokenizer), reply_format(self.tokenizer)
        self.spelling = Spelling(self.tokenizer)
        self.card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "easydel"}
        self.card["max_model_len"] = engine.max_model_len

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"this server has the model {self.name!r}, not {name!r:.200}"
            raise ApiError(message, 404, param="model", code="model_not_found")

    def check_health(self) -> None:
        if self.engine.failure:
            raise ApiError("the engine has failed; see the server's log", 503, code="engine_failed")

    def check_characters(self, count: int, param: str) -> None:
        if count > MAX_CHARACTERS_A_TOKEN * self.engine.max_model_len:
            raise self._too_long(f"{count} characters", param)

    def params(self, asked: Mapping[str, Any], length: int, param: str, usual: int | None = None) -> SamplingParams:
        """For a prompt of `length` tokens in the field `param`. `usual` is the route's own default for max_tokens."""
        room, wanted = self.engine.max_model_len - length, asked.get("max_tokens")
        if room < (1 if wanted is None else wanted):
            raise self._too_long(f"{length} tokens" + (f" and asks for {wanted} more" if wanted else ""), param)
        most = min(room, self.defaults.get("max_tokens") or usual or room)
        try:
            return SamplingParams(**{**self.defaults, "max_tokens": most, **asked})
        except ValueError as error:
            raise ApiError(
                str(error), param=next((word for word in str(error).split() if word in asked), None)
            ) from None

    def _too_long(self, size: str, param: str) -> ApiError:
        message = (
            f"this model's maximum context length is {self.engine.max_model_len} tokens, but the prompt has {size}"
        )
        return ApiError(message, param=param, code="context_length_exceeded")
