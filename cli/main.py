"""The `seamline` command. Commands import the engine only when they run, so that `--help` is quick."""

import gc
import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer

from ..errors import SeamlineError
from .bench import bench
from .check import check
from .devices import devices
from .graph import graph
from .output import PipeClosedError, notice, result
from .perplexity import perplexity
from .plan import plan
from .quantize import quantize
from .ranks import Command, for_this_rank
from .run import run
from .serve import serve
from .spellings import normalise

_COMMANDS = (run, plan, graph, check, bench, perplexity, quantize, serve, devices)
_OBJECTS_PER_COLLECTION = 1_000_000  # imports and passes make many objects and little garbage
_INTERRUPTED, _PIPE_CLOSED, _MISUSED = 130, 141, 2


def main() -> NoReturn:
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # a terminal that is not UTF-8
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # the tokenizer then refuses that one line
    status = execute(sys.argv[1:])
    gc.freeze()  # or the interpreter would search every graph for garbage on its way out
    sys.exit(status)


def execute(arguments: Sequence[str]) -> int:
    """The exit status."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: notice(f"warning: {message}")
            return _dispatch(list(arguments))
    except SeamlineError as error:
        notice(f"error: {error}")
        return 1
    except typer.TyperException as error:
        message: str = getattr(error, "format_message", error.__str__)()
        notice(f"error: {message.rstrip('.')}. See `{' '.join(['seamline', *_command_in(arguments)])} --help`.")
        return _MISUSED
    except (KeyboardInterrupt, typer.Abort):
        return _INTERRUPTED
    except PipeClosedError:
        return _PIPE_CLOSED


def _command_in(arguments: Sequence[str]) -> list[str]:
    return [name for name in arguments[:1] if any(name == command.__name__ for command in _COMMANDS)]


def _dispatch(arguments: list[str]) -> int:
    chosen: list[Command] = [command for command in _COMMANDS if command.__name__ in arguments[:1]]
    if not chosen:
        return _parse_and_run(arguments, _COMMANDS)
    with for_this_rank(chosen[0]) as command:
        return _parse_and_run(arguments, [command])


def _print_version(asked: bool) -> None:
    if asked:
        from ..engine.cluster.identity import version

        result(f"seamline {version()}")
        raise typer.Exit


def _overall(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Compile a language model for this machine, and run it."""


def _parse_and_run(arguments: list[str], commands: Sequence[Command]) -> int:
    app = typer.Typer(
        add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["--help", "-h"]}
    )
    app.callback()(_overall)
    chosen = _command_in(arguments)
    for command in commands:
        app.command(short_help=(command.__doc__ or "").partition(". ")[0].rstrip(".") + ".")(command)
    parser: Any = typer.main.get_command(app)
    if chosen:
        options = [p for p in parser.commands[chosen[0]].params if p.param_type_name == "option"]
        takes_value = {
            flag: not option.is_flag for option in options for flag in (*option.opts, *option.secondary_opts)
        }
        arguments[1:] = normalise(arguments[1:], takes_value | {"--help": False, "-h": False}, chosen[0])
    return parser.main(arguments or ["--help"], prog_name="seamline", standalone_mode=False) or 0
