"""What the installed packages promise: names with their arguments, config keys, and each command's flags."""

import contextlib
import importlib
import inspect
import io
import re

from easydel.infra.elarge_model.cli import main


class _Unspoken:
    def __repr__(self):
        return "..."


def stub(module_name, names=None):
    """A module as a .pyi file, from the objects themselves, so that lazy and generated ones count too."""
    module = importlib.import_module(module_name)
    found = [name for name in sorted(names or module.__all__) if hasattr(module, name)]
    return "".join(f"{line}\n" for name in found for line in _declare(name, getattr(module, name)))


def _declare(name, value):
    if inspect.isclass(value):
        members = [line for pair in sorted(_members(value).items()) for line in _declare(*pair)]
        return [f"class {name}:", *(f"    {line}" for line in members or ["..."])]
    if not inspect.isfunction(inspect.unwrap(getattr(value, "__func__", value))):
        return [f"{name} = ..."]
    signature = inspect.signature(getattr(value, "__func__", value))
    parameters = [p.replace(annotation=p.empty, default=_default(p)) for p in signature.parameters.values()]
    return [f"def {name}{inspect.Signature(parameters)}: ..."]


def _default(parameter):
    plain = type(parameter.default) in (bool, int, float, str, type(None))
    return parameter.default if plain or parameter.default is parameter.empty else _Unspoken()


def _members(cls):
    members = {}
    for owner in reversed(cls.__mro__):
        if owner.__module__.startswith("easydel."):
            members |= dict.fromkeys(inspect.get_annotations(owner)) | dict(vars(owner))
    special = ("__init__", "__call__", "__getitem__", "__iter__", "__len__", "__contains__")
    public = {name: value for name, value in members.items() if name in special or not name.startswith("_")}
    return {name: None if inspect.isclass(value) else value for name, value in public.items()}


def config_keys(schema, root=None, prefix=""):
    """The whole path of each key in a JSON Schema."""
    root = root or schema
    if schema.get("$ref", "#") != "#":  # An action may hold a whole config.
        schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
    keys = set()
    for name, inner in schema.get("properties", {}).items():
        keys |= {prefix + name, *config_keys(inner, root, f"{prefix}{name}.")}
    for inner in (*schema.get("anyOf", ()), *schema.get("allOf", ()), schema.get("items"), schema.get("then")):
        if isinstance(inner, dict):
            keys |= config_keys(inner, root, prefix)
    return keys


def printed(*argv):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main(argv)
    return output.getvalue()


def commands():
    names = re.findall(r"^  (\w+) ", printed("--help"), re.MULTILINE)
    return {name: sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", printed(name, "--help")))) for name in names}
