"""How a command declares its arguments and flags. It uses click alone: typer would add a fifth to the start."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import click

from .flags import GROUPS, gathered, shared_flags

Function = TypeVar("Function", bound=Callable[..., None])


class Count(click.types.IntParamType):
    def __init__(self, least: int | None = None) -> None:
        self._range = click.IntRange(min=least)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        whole, point, fraction = str(value).strip().partition(".")
        if point and set(fraction) == {"0"}:  # as in 512.0
            value = whole
        return self._range.convert(super().convert(value, param, ctx), param, ctx)


class _Argument(click.Argument):
    def __init__(self, *declarations: Any, about: str, **settings: Any) -> None:
        super().__init__(*declarations, **settings)
        self.about = about


def argument(name: str, shown: str, help: str, **settings: Any) -> Callable[[Function], Function]:
    return click.argument(name, cls=_Argument, metavar=shown, about=help, **settings)


takes_model = argument("model", "MODEL", "A GGUF file, a safetensors folder, owner/repo or owner/repo:Q4_K_M.")


def flag(name: str, kind: Any, help: str, *spellings: str, **settings: Any) -> Callable[[Function], Function]:
    """`kind` is bool, int, float, str, list[str] or a `Count`. Without spellings, the flag is spelled as its name."""
    if kind is bool:
        settings |= {"is_flag": True}
    elif kind == list[str]:
        settings |= {"multiple": True}
    else:
        settings |= {"type": Count() if kind is int else kind}
    spellings = spellings or (f"--{name.replace('_', '-')}",)
    return click.option(*spellings, name, help=help, show_default=settings.get("default") is not None, **settings)


class Command(click.Command):
    groups: list[str]

    def invoke(self, ctx: click.Context) -> None:
        assert self.name and self.callback
        given = {
            name: (list(value) or None) if isinstance(value, tuple) else value for name, value in ctx.params.items()
        }
        self.callback(**gathered(self.name, self.groups, given))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if arguments := [(each.metavar or "", each.about) for each in self.params if isinstance(each, _Argument)]:
            with formatter.section("Arguments"):
                formatter.write_dl(arguments)
        click.Command.format_options(self, ctx, formatter)


def command(function: Callable[..., None]) -> Command:
    name = function.__name__.removesuffix("_models")  # a function named list would hide the type
    summary = (function.__doc__ or "").partition(". ")[0].rstrip(".") + "."
    made = click.command(name, Command, short_help=summary)(function)
    made.groups = [group for group in GROUPS if group in inspect.signature(function).parameters]
    for group in made.groups:
        for key, kind, help, spellings in shared_flags(group):
            flag(key, kind, help, *spellings, default=None)(made)
    return made
