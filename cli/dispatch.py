"""Runs the command that the arguments name. Commands import the engine only when they run, for a quick `--help`."""

import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from ..errors import SeamlineError
from .bench import bench
from .check import check
from .devices import devices
from .embed import embed
from .graph import graph
from .llama_cpp.command_line import Parameter, translate
from .main import INTERRUPTED
from .models.commands import list_models, pull, rm
from .output import PipeClosedError, notice, result
from .perplexity import perplexity
from .plan import plan
from .quantize import quantize
from .ranks import Command, for_this_rank
from .run import run
from .serve import serve

_COMMANDS = (run, embed, plan, graph, check, bench, perplexity, quantize, serve, pull, list_models, rm, devices)
_PIPE_CLOSED, _MISUSED = 141, 2
_NO_THREAD = "can't start new thread"


def dispatch(arguments: Sequence[str]) -> int:
    """The exit status."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: notice(f"warning: {' '.join(str(message).splitlines())}")
            return _run_for_this_rank(list(arguments))
    except typer.TyperException as error:
        message: str = getattr(error, "format_message", error.__str__)()
        notice(f"error: {message.rstrip('.')}. See `{' '.join(['seamline', *_command_in(arguments)])} --help`.")
        return _MISUSED
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except PipeClosedError:
        return _PIPE_CLOSED
    except (SeamlineError, RuntimeError, MemoryError) as error:
        if (explained := _explanation(error)) is None:
            raise
        notice(f"error: {explained}")
        return 1


def _explanation(error: Exception) -> str | None:
    """Any library may run out of threads or memory, and the hub's client is then taken to be offline."""
    if any(isinstance(each, RuntimeError) and each.args == (_NO_THREAD,) for each in (error, error.__cause__)):
        return (
            "The system refused to start another thread. "
            "Lower -t, or raise the limits on processes and address space (ulimit -u, -v)."
        )
    if isinstance(error, MemoryError):
        return "Memory ran out. Lower -c or -t, or raise the limit on address space (ulimit -v)."
    return str(error) if isinstance(error, SeamlineError) else None


def _name_of(command: Command) -> str:
    return command.__name__.removesuffix("_models")  # a function named list would hide the type


def _command_in(arguments: Sequence[str]) -> list[str]:
    return [name for name in arguments[:1] if any(name == _name_of(command) for command in _COMMANDS)]


def _run_for_this_rank(arguments: list[str]) -> int:
    chosen: list[Command] = [command for command in _COMMANDS if _name_of(command) in arguments[:1]]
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
        app.command(_name_of(command), short_help=(command.__doc__ or "").partition(". ")[0].rstrip(".") + ".")(command)
    parser: Any = typer.main.get_command(app)
    if chosen:
        options = [p for p in parser.commands[chosen[0]].params if p.param_type_name == "option"]
        parameters = {
            flag: Parameter(option.name, not option.is_flag, option.multiple)
            for option in options
            for flag in (*option.opts, *option.secondary_opts)
        }
        arguments[1:] = translate(arguments[1:], parameters, chosen[0])
    return parser.main(arguments or ["--help"], prog_name="seamline", standalone_mode=False) or 0
