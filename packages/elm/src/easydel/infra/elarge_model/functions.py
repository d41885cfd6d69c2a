"""How a file names a Python function. Nothing here imports one."""

import inspect
import re
import sys
from functools import reduce

IMPORT_PATH = re.compile(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*(\.\w+)*")
PLACEHOLDER = re.compile(r"<.+>")


def placeholder(value: object) -> str:
    """What a file has in place of an object that it can't hold."""
    name = getattr(value, "__qualname__", None)
    return f"<{name if isinstance(name, str) else type(value).__qualname__}>"


def import_path(function: object) -> str | None:
    """The `package.module:function` under which another process would find this very function, if there is one."""
    module, name = (str(getattr(function, attribute, "")) for attribute in ("__module__", "__qualname__"))
    if module in ("__main__", "__mp_main__") or inspect.isbuiltin(function):
        return None
    found = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))
    return path if found is function and IMPORT_PATH.fullmatch(path := f"{module}:{name}") else None
