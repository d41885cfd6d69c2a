"""`easydel generate`: one reply, printed as it is made."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers.decoders import DecodeStream

from easydel.infra.elarge_model import Settings, build_model, find_model, load_settings
from easydel.infra.factory.hub import Json
from easydel.trainers.data import Tokenizer, load_tokenizer
from easydel.trainers.process import tune_process
from easydel.trainers.run.folder import is_run_folder, read_config
from easydel.trainers.run.stored import StoredRun
from easydel.trainers.shipping.export_folder import export_is_current


def stream_reply(
    name: str, adapter: str | None, dtype: str, prompt: str, write: Callable[[str], None], **sampling: Any
) -> None:
    tune_process()
    settings, tokenizer, load = _open(name, adapter, {"dtype": dtype, "param_dtype": dtype})
    _, registration, hf_config = find_model(settings)
    if not hasattr(registration.module, "generate"):
        raise ValueError(f"{settings.model.name_or_path} is a {registration.module.__name__}: it writes no text.")
    ids = tokenizer.encode_prompt(prompt)
    if not ids:
        raise ValueError("--prompt is empty.")
    # A token's text can depend on the one before it, and a character can span several tokens.
    decoder = DecodeStream(ids=[] if hf_config.get("is_encoder_decoder") else ids[-4:], skip_special_tokens=True)

    def on_token(tokens: np.ndarray) -> None:
        if (token := int(tokens[0])) not in tokenizer.stop_ids:
            write(decoder.step(tokenizer.backend, token) or "")

    load().generate(np.array([ids]), eos_token_id=tokenizer.stop_ids or None, on_token=on_token, **sampling)


def _open(name: str, adapter: str | None, loader: dict[str, str]) -> tuple[Settings, Tokenizer, Callable[[], Any]]:
    """A run folder means its newest checkpoint. An export of that one serves, since it needs no base model."""
    model: Json = {"name_or_path": name, "adapter": adapter}
    if is_run_folder(folder := Path(name).expanduser()):
        if not export_is_current(folder):
            if adapter:
                raise ValueError(f"--adapter needs whole weights: `easydel export` the run in {name}, and name that.")
            run = StoredRun(folder, None, **loader)
            return run.settings, run.tokenizer, lambda: run.load()[0]
        variables = read_config(folder)["model"].get("chat_template_kwargs")
        model |= {"name_or_path": str(folder / "export"), "chat_template_kwargs": variables}
    settings = load_settings({"model": model, "loader": loader})
    find_model(settings)  # Its message for a wrong name is better than the tokenizer's.
    return settings, load_tokenizer(settings.model, settings.loader), lambda: build_model(settings)
