"""Loading and saving configs, and the conversions that go with them."""

from collections.abc import Sequence

from easydel.infra.factory.inference import infer_task_from_hf_config

from .files import storage, writing
from .files.document import read
from .normalizer import normalize
from .problems import ConfigError
from .types import Config, ELMConfig
from .values import as_map, coerce_dtype, coerce_precision, deep_merge, normalize_task, prune_nones

__all__ = [
    "as_map",
    "coerce_dtype",
    "coerce_precision",
    "deep_merge",
    "infer_task_from_hf_config",
    "load_elm_config",
    "normalize_task",
    "prune_nones",
    "save_elm_config",
]


def load_elm_config(json_file_path: object, overrides: Sequence[str] = ()) -> ELMConfig:
    """Reads a JSON, YAML or TOML file, with the files that it `extends`, and normalizes it. It doesn't validate.

    The path may be text, a `PathLike`, an object with `read_text`, or a `gs://` or `s3://` URL.

    Raises:
        ConfigError: the file is malformed, repeats a key or names no model.
        OSError: the file can't be read.
    """
    document = read(json_file_path, overrides)
    if document.repeats:
        raise ConfigError(document.repeats)
    try:
        return normalize(document.data)
    except ConfigError as error:
        raise ConfigError([document.locate(problem) for problem in error.problems]) from None


def save_elm_config(config: Config, json_file_path: object) -> None:
    """Writes a config in one atomic step, leaving out every token. The suffix picks YAML or TOML; JSON otherwise.

    Raises:
        ValueError: the config holds a function or another object that no file can.
    """
    storage.write_text(json_file_path, writing.dumps(config, storage.syntax_of(json_file_path)))
