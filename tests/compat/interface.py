"""Print the command line and the public Python names of `streamsrv`, as JSON.

This file runs as a script, so that it can describe a release as well as today's code.
Whatever may gain members is an object, and whatever must stay as it is, is a list or a scalar.
"""

import dataclasses
import inspect
import json
import os
from pathlib import Path

import click

import streamsrv
import streamsrv.cli
import streamsrv.testing

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (streamsrv, streamsrv.testing)
    for name in module.__all__
}
MADE_BY_THE_LIBRARY = [streamsrv.Server]  # so the constructor is private
SPECIAL_METHODS = ("__init__", "__new__", "__enter__", "__exit__", "__aenter__", "__aexit__")


def describe_command(command, context):
    options = [p for p in command.get_params(context) if isinstance(p, click.Option)]
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    return {
        "options": {
            spelling: {"same as": max(option.opts, key=len), **describe_flag(option, context)}
            for option in options
            for spelling in option.opts + option.secondary_opts
        },
        "arguments": {n: describe_flag(argument, context) for n, argument in enumerate(arguments)},
        "required": [sum(a.required for a in arguments), *(o.opts for o in options if o.required)],
    }


def describe_flag(flag, context):
    info = flag.to_info_dict()
    default = flag.get_default(context) if info["default"] is not None else None
    described = {
        "type": flag.type.name,
        "default": None if default is None else str(flag.type_cast_value(context, default)),
        **{key: info.get(key) for key in ("nargs", "multiple", "is_flag", "count")},
        **{key: info["type"][key] for key in ("min", "max") if key in info["type"]},
    }
    if choices := info["type"].get("choices"):
        described["choices"] = dict.fromkeys(choices, True)
    if flag.envvar:
        described["variable"] = flag.envvar
        if flag.multiple:
            described["variable 'a b,c' means"] = flag.type.split_envvar_value("a b,c")
    return described


def describe_cli():
    main = streamsrv.cli.main
    root = click.Context(main, **main.context_settings)
    commands = {name: main.get_command(root, name) for name in main.list_commands(root)}
    return {"streamsrv": describe_command(main, root)} | {
        f"streamsrv {name}": describe_command(c, click.Context(c, root, **c.context_settings))
        for name, c in commands.items()
    }


def describe_value(value):
    """A dataclass is described field by field, so that it may gain fields."""
    if dataclasses.is_dataclass(value):
        return {"class": type(value).__name__, "fields": dataclasses.asdict(value)}
    return "<host name>" if value == os.uname().nodename.lower() else repr(value)


def describe_function(function):
    parameters = inspect.signature(function).parameters.values()
    described = {}
    for position, parameter in enumerate(parameters):
        described[parameter.name] = entry = {"kind": parameter.kind.description}
        if parameter.kind is not parameter.KEYWORD_ONLY:
            entry["position"] = position
        if parameter.default is not parameter.empty:
            entry["default"] = describe_value(parameter.default)
    return {
        "async": inspect.iscoroutinefunction(function),
        "parameters": described,
        "required": [
            p.name
            for p in parameters
            if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ],
    }


def describe_class(cls):
    members = {}
    for owner in reversed(cls.__mro__):
        if not owner.__module__.startswith("streamsrv"):
            continue
        for name in [*inspect.get_annotations(owner), *vars(owner)]:
            is_special = name in SPECIAL_METHODS and cls not in MADE_BY_THE_LIBRARY
            if is_special or not name.startswith("_"):
                member = getattr(cls, name, None)
                members[name] = describe_function(member) if inspect.isfunction(member) else {}
    described = {
        "bases": {
            base.__name__: True
            for base in cls.__mro__[1:]
            if base in PUBLIC.values() or base.__module__ == "builtins"
        },
        "abstract": sorted(getattr(cls, "__abstractmethods__", ())),
        "members": members,
    }
    if dataclasses.is_dataclass(cls):
        described["frozen"] = cls.__dataclass_params__.frozen
        described["fields"] = {
            field.name: {"default": describe_value(field.default_factory())}
            if callable(field.default_factory)
            else {}
            for field in dataclasses.fields(cls)
        }
    if issubclass(cls, tuple):
        described["tuple"] = cls._fields
    return described


if __name__ == "__main__":
    os.environ.pop("XDG_STATE_HOME", None)
    Path.home = lambda: Path("~")
    library = {
        name: describe_class(thing) if inspect.isclass(thing) else describe_function(thing)
        for name, thing in PUBLIC.items()
    }
    print(json.dumps({"cli": describe_cli(), "library": library}, indent=1))
