"""A key that validates and that nothing reads would be an option accepted and ignored."""

import ast
from pathlib import Path

from easydel.infra.elarge_model.types import schema_keys

PACKAGES = Path(__file__).parents[2] / "packages"
# The rest of elm declares and checks keys, which is not acting on them.
READERS = (
    "trainers/src/**/*.py",
    "models/src/easydel/infra/**/*.py",
    "elm/src/**/build*.py",
    "elm/src/**/normalizer.py",
)
# These only restate `quantization.model`: elm checks that they agree with it, and folds them in.
FOLDED_IN_BY_ELM = {"quantization.apply_quantization"}


def names_read(source):
    """Strings that the code looks up: subscripts, arguments of calls, and what loops go over. Not other constants."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Subscript(slice=key, ctx=ast.Load()):
                keys = [key]
            case ast.Call(args=arguments, keywords=keywords):
                keys = [*arguments, *(keyword.value for keyword in keywords)]
            case ast.For(iter=ast.Tuple(elts=keys)) | ast.comprehension(iter=ast.Tuple(elts=keys)):
                pass
            case ast.FunctionDef(name="from_pretrained"):  # build_model passes the loader section by keyword
                yield from (argument.arg for argument in node.args.kwonlyargs)
                continue
            case _:
                continue
        keys = [side for key in keys for side in ((key.body, key.orelse) if isinstance(key, ast.IfExp) else [key])]
        yield from (key.value for key in keys if isinstance(key, ast.Constant))


def test_every_key_is_read_or_declared_to_have_no_effect():
    read = {name for files in READERS for path in PACKAGES.glob(files) for name in names_read(path.read_text("utf-8"))}
    acting = [path for path, key in schema_keys().items() if not key.no_effect and not key.read_as]
    assert len(acting) > 80
    assert {path for path in acting if path.rpartition(".")[2] not in read} == FOLDED_IN_BY_ELM


def test_a_key_that_is_only_listed_does_not_count_as_read():
    assert set(names_read('FREE = ("listed",)\nrate = settings["used"]\nsettings["written"] = 1')) == {"used"}
