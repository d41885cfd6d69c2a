"""Command-line flags from keyword defaults."""

import argparse
import sys
from typing import Any

from .terminal import Parser

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class StoreTupleAction(argparse.Action):
    """Stores `1,-1,1` as `(1, -1, 1)`. Anything but integers raises `argparse.ArgumentTypeError`."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, option_string: Any = None
    ) -> None:
        try:
            parsed = tuple(int(part) for part in values.strip("()[] ").removesuffix(",").split(","))
        except ValueError:
            raise argparse.ArgumentTypeError(
                f"{option_string or self.dest} takes integers separated by commas, such as 1,-1,1; got {values!r}"
            ) from None
        setattr(namespace, self.dest, parsed)


def define_flags_with_default(
    _required_fields: list[str] | None = None, **kwargs: Any
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Parses `sys.argv` with one `--name` flag per keyword, and returns the values and the defaults.

    A flag has its default's type. Booleans take `true` or `false`, tuples take integers separated by commas, lists
    take any number of values, and `None` takes a string.

    Raises:
        ValueError: a name in `_required_fields` has no value, or an empty one.
    """
    required = _required_fields or []
    parser = Parser()
    for name, default in (dict.fromkeys(required) | kwargs).items():
        hint = "required" if name in required else "default: %(default)s"
        parser.add_argument(f"--{name}", default=default, help=hint, **_parsing(default))
    # argparse takes `-1,1` for an option, unless `=` joins it to its flag.
    words: list[str] = []
    for word in sys.argv[1:]:
        if words and isinstance(kwargs.get(words[-1].removeprefix("--")), tuple) and words[-1].startswith("--"):
            word = f"{words.pop()}={word}"
        words.append(word)
    arguments = parser.parse_args(words)
    if missing := [f"--{name}" for name in required if getattr(arguments, name) in (None, "")]:
        raise ValueError(f"Missing required flags: give a value for {', '.join(missing)}")
    return arguments, kwargs


def _parsing(default: Any) -> dict[str, Any]:
    match default:
        case bool():
            return {"type": boolean, "nargs": "?", "const": True}
        case tuple():
            return {"action": StoreTupleAction}
        case list():
            return {"type": _parsing(default[0] if default else None).get("type"), "nargs": "*"}
        case None:
            return {"type": str}
        case _:
            return {"type": type(default)}


def boolean(text: str) -> bool:
    try:
        return _BOOLEANS[text.lower()]
    except KeyError:
        raise argparse.ArgumentTypeError(f"expected true or false, got {text!r}") from None
