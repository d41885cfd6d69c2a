"""`easydel generate`: one reply, printed as it is made."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tokenizers.decoders import DecodeStream

from easydel.inference.loading import Opened


def stream_reply(
    opened: Opened, prompt: str, system: str | None, write: Callable[[str], None], **sampling: Any
) -> None:
    tokenizer = opened.tokenizer
    ids = tokenizer.encode_prompt(prompt, system)
    if not ids:
        raise ValueError("--prompt is empty.")
    # A token's text can depend on the one before it, and a character can span several tokens.
    before = [] if tokenizer.model_config.get("is_encoder_decoder") else ids[-4:]
    decoder = DecodeStream(ids=before, skip_special_tokens=True)

    def on_token(tokens: np.ndarray) -> None:
        if (token := int(tokens[0])) not in tokenizer.stop_ids:
            write(decoder.step(tokenizer.backend, token) or "")

    opened.load().generate(np.array([ids]), eos_token_id=tokenizer.stop_ids or None, on_token=on_token, **sampling)
