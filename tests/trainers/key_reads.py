"""Which keys of a config some source code reads, by their whole paths. It runs none of that code.

It follows a config from where it is loaded or annotated, through variables, attributes, arguments and results, as
attributes or as dicts. Functions and attributes are known by their names alone, and a container by what it holds.
"""

import ast
import re
from collections import defaultdict
from functools import cache

from easydel.infra.elarge_model.schema.registry import built_in_methods, catalog

LOADERS = ("load_settings", "resolve_config", "normalize", "settings_from_arguments", "config_from_arguments")
CAN_HOLD_A_SECTION = ("Settings", "Mapping", "dict", "Dict", "Json", "Any", "object")


class Held(dict):
    """What each variable, field and result may be, with a note of the sizes at which they were looked up."""

    def __init__(self):
        self.touched = {}

    def __getitem__(self, place):
        values = self.setdefault(place, set())
        self.touched.setdefault(place, len(values))
        return values

    def grown(self, sizes):
        return any(len(self.get(place)) > size for place, size in sizes.items())


class Reads:
    """A value is a set of the things that it may be: sections, as tuples of names, and the names of keys, as text."""

    def __init__(self, sources):
        self.known = {tuple(path.split(".")): bool(one.kind.sections()) for path, one in catalog().items()}
        self.names = {name for path in self.known for name in path} | set(catalog())
        self.paths, self.held, self.parameters = set(), Held(), defaultdict(list)
        modules = [ast.parse(source) for source in sources]
        self.held["global", "MODEL_SECTIONS"] = {
            name for name in catalog() if name.endswith("model") and "." not in name
        }
        for node in (node for module in modules for node in ast.walk(module)):
            self.declare(node)
        # Each statement is gone over again until nothing that it touches has grown.
        seen = {statement: None for module in modules for statement in module.body}
        while stale := [one for one, sizes in seen.items() if sizes is None or self.held.grown(sizes)]:
            for statement in stale:
                seen[statement] = self.held.touched = {}
                self.value(statement, "global")

    def declare(self, node):
        if isinstance(node, ast.FunctionDef):
            self.parameters[node.name].append(slots(node))
        elif isinstance(node, ast.ClassDef):
            fields = [("field", one.target.id) for one in node.body if isinstance(one, ast.AnnAssign)]
            made_by = [slots(one) for one in node.body if getattr(one, "name", "") == "__init__"]
            self.parameters[node.name] += made_by or [fields]
            for call in ast.walk(node):
                if isinstance(call, ast.Call) and getattr(call.func, "id", "") == "cls":
                    call.func.id = node.name

    def under(self, sections, names):
        """Records the keys that these names pick from these sections, and gives those that are sections again."""
        picked = {(*section, *name.split(".")) for section in only(tuple, sections) for name in only(str, names)}
        picked &= self.known.keys()
        self.paths |= {".".join(path) for path in picked}
        return {path for path in picked if self.known[path]}

    def member(self, owner, names):
        return self.under(owner, names).union(
            *(self.held["field", name] | self.held["global", name] for name in only(str, names))
        )

    def bind(self, target, value, scope):
        match target:
            case ast.Name(id=name):
                self.held[scope, name] |= value
            case ast.Attribute(attr=name):
                self.held["field", name] |= only(tuple, value)
            case ast.Tuple(elts=targets):
                for one in targets:
                    self.bind(one, value, scope)

    def value(self, node, scope):
        match node:
            case ast.Constant(value=str(text)):
                return {text} & self.names
            case ast.JoinedStr() | ast.Raise():  # Quoting a key in a message is not acting on it.
                return set()
            case ast.Name(id=name):
                return self.held[scope, name] | self.held["global", name]
            case ast.Attribute(value=owner, attr=name, ctx=ast.Load()):
                return self.member(self.value(owner, scope), {name})
            case ast.Subscript(value=owner, slice=index, ctx=ast.Load()):
                owners, names = self.value(owner, scope), self.value(index, scope)
                return self.member(owners, names) if names else owners
            case ast.Call():
                return self.call(node, scope)
            case ast.FunctionDef():
                return self.function(node, scope)
            case ast.Return(value=result) if result:
                self.held["result", self.within.name] |= admitted(self.value(result, scope), self.within.returns)
                return set()
            case ast.Assign(targets=targets, value=source):
                found = self.value(source, scope)
                for target in targets:
                    self.bind(target, found, scope)
                return found
            case ast.NamedExpr(target=target, value=source):
                self.bind(target, found := self.value(source, scope), scope)
                return found
            case ast.For(target=target, iter=source) | ast.comprehension(target=target, iter=source):
                self.bind(target, self.value(source, scope), scope)
            case ast.AnnAssign(target=target, value=source):
                self.bind(target, admitted(self.value(source, scope) if source else set(), node.annotation), scope)
                return set()
            case ast.Dict(keys=names, values=items):  # What is under a fixed name is found by that name.
                found = set()
                for name, item in zip(names, items, strict=True):
                    held = self.value(item, scope)
                    if isinstance(name, ast.Constant):
                        self.held["field", name.value] |= only(tuple, held)
                    found |= only(str, held) if isinstance(name, ast.Constant) else held
                return found
        return set().union(*(self.value(child, scope) for child in ast.iter_child_nodes(node)))

    def function(self, node, outer):
        scope = node if outer == "global" else outer
        arguments = node.args
        for argument in arguments.args + arguments.kwonlyargs:
            self.held[scope, argument.arg] |= admitted(self.held[("given", node), argument.arg], argument.annotation)
        for argument, default in zip(reversed(arguments.args), reversed(arguments.defaults), strict=False):
            self.held[scope, argument.arg] |= self.value(default, scope)
        if arguments.kwarg:
            self.held[scope, arguments.kwarg.arg] |= self.held["keywords", node.name]
        for statement in node.body:
            self.within = node
            self.value(statement, scope)
        self.within = scope
        if any("property" in ast.unparse(one) for one in node.decorator_list):
            self.held["field", node.name] |= self.held["result", node.name]
        return set()

    def call(self, node, scope):
        name = getattr(node.func, "id", None) or getattr(node.func, "attr", "")
        owner = self.value(getattr(node.func, "value", node.func), scope)
        given = [self.value(one, scope) for one in node.args]
        named = [(one.arg, self.value(one.value, scope)) for one in node.keywords]
        if name in LOADERS:
            return {()}
        if name in ("getattr", "lookup", "get", "built_in") and given:
            return self.member(*(given[:2] if name in ("getattr", "lookup") else (owner, given[0])))
        for parameters in self.parameters.get(name, ()):
            for slot, value in zip(parameters, given, strict=False):
                self.held[slot] |= value
            for slot, (keyword, value) in ((slot, pair) for slot in parameters for pair in named):
                if keyword is None and only(tuple, value):
                    self.held[slot] |= self.member(value, {slot[1]})
                elif keyword == slot[1]:
                    self.held[slot] |= value
        self.held["keywords", name] |= only(str, set().union(*(value for _, value in named)))
        if name in self.parameters and name not in ("to_dict", "items"):
            return self.held["result", name]
        return (owner if name in ("items", "values") else only(tuple, owner)).union(
            *(only(tuple, value) for value in given)
        )


def only(kind, values):
    return {value for value in values if isinstance(value, kind)}


def slots(function):
    arguments = function.args.args + function.args.kwonlyargs
    return [(("given", function), one.arg) for one in arguments if one.arg not in ("self", "cls")]


@cache
def places():
    """Where each class of settings sits in a config, if that is one place."""
    found = defaultdict(set, {"Settings": {()}})
    for path, one in catalog().items():
        for section in one.kind.sections():
            found[section.__name__].add(tuple(path.split(".")))
    found |= {kind.__name__: {("trainer",)} for method in built_in_methods().values() for kind in method.__mro__[:-3]}
    return {name: paths for name, paths in found.items() if len(paths) == 1}


def admitted(values, annotation):
    """An annotation that names a section settles the matter, and one that can't hold a section rules them out."""
    names = re.findall(r"\w+", ast.unparse(annotation)) if annotation else ["Any"]
    if named := set().union(*(places().get(name, ()) for name in names)):
        return named
    return values if any(name.endswith(CAN_HOLD_A_SECTION) for name in names) else only(str, values)
