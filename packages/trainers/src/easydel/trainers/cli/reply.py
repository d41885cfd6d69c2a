"""`easydel generate`: one reply, printed as it is made."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tokenizers.decoders import DecodeStream

from easydel.infra.elarge_model import Settings, build_model, find_model
from easydel.trainers.data import load_tokenizer
from easydel.trainers.process import tune_process


def stream_reply(settings: Settings, prompt: str, write: Callable[[str], None], **sampling: Any) -> None:
    tune_process()
    _, registration, hf_config = find_model(settings)
    if not hasattr(registration.module, "generate"):
        raise ValueError(f"{settings.model.name_or_path} is a {registration.module.__name__}: it writes no text.")
    tokenizer = load_tokenizer(settings.model, settings.loader)
    ids = tokenizer.encode_prompt(prompt)
    if not ids:
        raise ValueError("--prompt is empty.")
    # A token's text can depend on the one before it, and a character can span several tokens.
    decoder = DecodeStream(ids=[] if hf_config.get("is_encoder_decoder") else ids[-4:], skip_special_tokens=True)

    def on_token(tokens: np.ndarray) -> None:
        if (token := int(tokens[0])) not in tokenizer.stop_ids:
            write(decoder.step(tokenizer.backend, token) or "")

    build_model(settings).generate(
        np.array([ids]), eos_token_id=tokenizer.stop_ids or None, on_token=on_token, **sampling
    )
