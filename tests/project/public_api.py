"""Prints the public API, a line for each thing that somebody's program may rely on."""

import ast
import dataclasses
import functools
import importlib
import inspect
import sys
import textwrap
import types
import typing

import pydantic
import typer

from megatron_bridge import Recipe, families, hooks, losses
from megatron_bridge.cli import app
from megatron_bridge.config.descriptions import describe_options
from megatron_bridge.config.sections.custom_model import CustomModelConfig
from megatron_bridge.config.sections.transformers_model import TransformersModelConfig
from megatron_bridge.families import catalog
from megatron_bridge.planning.hook_catalog import GROUP, ON_BY_DEFAULT

MODULES = [
    f"megatron_bridge{part}"
    for part in ("", ".events", ".families", ".hooks", ".losses", ".optimizers", ".testing")
]
OPERATORS = {
    f"__{name}__"
    for name in ("add", "radd", "mul", "rmul", "contains", "bool", "call", "setitem", "truediv")
}


class Listing:
    """Types are spelt out here, since Python's own way of printing them varies by version."""

    def __init__(self):
        modules = map(importlib.import_module, MODULES)
        self.names = {
            f"{module.__name__}.{name}": getattr(module, name)
            for module in modules
            for name in sorted(getattr(module, "__all__", ()))
        }
        self.classes = {each for each in self.names.values() if inspect.isclass(each)}
        self.internal_types = set()
        """Those of ours that appear in a public signature, and cannot be imported publicly."""
        self.lines = [line for pair in self.names.items() for line in self._describe(*pair)]
        self.lines += dict.fromkeys([*_keys(Recipe, ""), *_keys(CustomModelConfig, "model.")])
        self.lines += [line for line in _keys(TransformersModelConfig, "model.") if "trust" in line]
        for key, package in ("hooks", hooks), ("loss.terms", losses):
            self.lines += [
                f"recipe key {key}.{n}: {k.__name__}" for n, k in package.BUILT_IN.items()
            ]
        self.lines += [f"default hook {n} {when}".strip() for n, when in ON_BY_DEFAULT.items()]
        self.lines += [f"family {name}" for name in (*catalog.BUILT_IN, catalog.TRANSFORMERS)]
        self.lines += [
            f"entry point group {catalog.GROUP}",
            f"entry point group {GROUP}",
            *self._commands(),
        ]

    def __str__(self):
        return "".join(f"{line}\n" for line in self.lines)

    def _commands(self):
        for name, command in sorted(typer.main.get_command(app).commands.items()):
            yield f"command {name}"
            hints = _hints(inspect.unwrap(command.callback))
            for place, each in enumerate(command.params, 1):
                flags = [flag for flag in each.opts + each.secondary_opts if flag.startswith("-")]
                title = " ".join(flags) or f"argument {place}"
                default = "" if each.required else f" = {each.default}"
                yield f"    {name} {title}: {self._type(hints[each.name])}{default}"

    def _describe(self, name, value):
        if inspect.ismodule(value):
            yield f"module {name}"
        elif inspect.isfunction(value):
            yield f"def {name}{self._signature(value)}"
        elif inspect.isclass(value):
            yield from self._class(name, value)
        elif isinstance(value, families.Family):
            yield f"{name}: Family"
        else:
            yield f"{name} = {self._type(value)}"

    def _class(self, name, kind):
        shown = [b for b in kind.__mro__[1:-1] if b in self.classes or not _is_ours(b)]
        inherited = {base for each in shown for base in each.__mro__}
        bases = [b for b in shown if not any(b in other.__mro__[1:] for other in shown)]
        yield f"class {name}({', '.join(base.__name__ for base in bases)})".removesuffix("()")
        own = [base for base in kind.__mro__[:-1] if base not in inherited]
        members = dict(self._fields(kind, own))
        for base in own:
            for member, text in self._members(kind, base):
                members.setdefault(member, text)
        yield from (f"    {kind.__name__}.{key}{members[key]}" for key in sorted(members))

    def _fields(self, kind, own):
        if issubclass(kind, pydantic.BaseModel) and kind is not Recipe:
            for option in describe_options(kind):
                if option.owner in own:
                    self._type(kind.model_fields[option.name].annotation)
                    yield option.name, _option(option)
        elif dataclasses.is_dataclass(kind):
            for place, field in enumerate(dataclasses.fields(kind)):
                base = next((b for b in own if field.name in inspect.get_annotations(b)), None)
                if base and not field.name.startswith("_"):
                    hint = typing.get_type_hints(kind, localns=_namespace_of_class(kind))[
                        field.name
                    ]
                    default = (
                        "" if field.default is dataclasses.MISSING else f" = {field.default!r}"
                    )
                    position = "" if field.kw_only else f"  (argument {place + 1})"
                    yield field.name, f": {self._type(hint)}{default}{position}"

    def _members(self, kind, base):
        is_model = issubclass(kind, pydantic.BaseModel)
        has_own_init = not (dataclasses.is_dataclass(base) or typing.Protocol in base.__bases__)
        for name, member in vars(base).items():
            is_special = name in OPERATORS or (name == "__init__" and has_own_init)
            if (name.startswith("_") and not is_special) or (
                is_model and hasattr(pydantic.BaseModel, name) and not is_special
            ):
                continue
            if kind.__name__ == "EventRecorder" and name.startswith("on_"):
                continue  # one for each event that this process has defined
            if isinstance(member, property | functools.cached_property):
                getter = member.fget if isinstance(member, property) else member.func
                yield name, f": {self._type(_hints(getter)['return'])}"
            elif callable(function := getattr(member, "__func__", member)):
                yield name, self._signature(function)
                if name == "__init__":
                    yield from ((each, "") for each in _attributes_set_in(function))
            elif not inspect.isdatadescriptor(member):  # a named tuple's field, or a slot
                yield name, f" = {member!r}"
        for name in inspect.get_annotations(base):
            if not (name.startswith("_") or (is_model and name in kind.model_fields)):
                yield name, ""

    def _signature(self, function):
        hints, parts = _hints(function), []
        parameters = list(inspect.signature(function).parameters.values())
        for each, following in zip(parameters, [*parameters[1:], None], strict=True):
            if each.kind is each.KEYWORD_ONLY and not any(p.startswith("*") for p in parts):
                parts.append("*")
            text = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "") + each.name
            text += f": {self._type(hints[each.name])}" if each.name in hints else ""
            parts.append(text + ("" if each.default is each.empty else f" = {each.default!r}"))
            if each.kind is each.POSITIONAL_ONLY and getattr(following, "kind", None) != each.kind:
                parts.append("/")
        return f"({', '.join(parts)}) -> {self._type(hints.get('return', typing.Any))}"

    def _type(self, hint):
        origin, parts = typing.get_origin(hint), typing.get_args(hint)
        if origin is typing.Annotated:
            return self._type(parts[0])
        if origin in (typing.Union, types.UnionType):
            return " | ".join(sorted(map(self._type, parts), key=lambda t: (t == "None", t)))
        if origin is typing.Literal:
            return f"Literal[{', '.join(map(repr, parts))}]"
        if origin is not None:
            return f"{self._type(origin)}[{', '.join(map(self._type, parts))}]"
        if isinstance(hint, list):
            return f"[{', '.join(map(self._type, hint))}]"
        if inspect.isclass(hint) and _is_ours(hint) and hint not in self.classes:
            self.internal_types.add(hint)
        return {types.NoneType: "None", None: "None", ...: "..."}.get(hint) or hint.__name__


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "megatron_bridge"


def _hints(function):
    return typing.get_type_hints(function, _namespace(inspect.unwrap(function).__module__))


def _namespace_of_class(kind):
    ours = filter(_is_ours, reversed(kind.__mro__))
    return {name: value for base in ours for name, value in _namespace(base.__module__).items()}


@functools.cache
def _namespace(module):
    """With what it imports for type checkers alone."""
    names = dict(vars(sys.modules[module]))
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            exec(compile(ast.Module(node.body, []), module, "exec"), names)
    return names


def _attributes_set_in(function):
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()) if not name.startswith("_"):
                yield name


def _option(option):
    return f": {option.type}" + ("" if option.default is None else f" = {option.default}")


def _keys(section, prefix):
    for option in describe_options(section):
        yield f"recipe key {prefix}{option.name}{_option(option)}"
        for inner in dict.fromkeys(_sections_in(section.model_fields[option.name].annotation)):
            yield from _keys(inner, f"{prefix}{option.name}.")


def _sections_in(hint):
    if inspect.isclass(hint) and not typing.get_args(hint) and issubclass(hint, pydantic.BaseModel):
        yield hint
    for part in typing.get_args(hint):
        yield from _sections_in(part)


if __name__ == "__main__":
    print(Listing(), end="")
