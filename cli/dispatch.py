"""Runs the command that the arguments name. Commands import the engine only when they run, for a quick `--help`."""

import warnings
from collections.abc import Sequence
from pkgutil import resolve_name

import click

from ..errors import SeamlineError
from .command import Command
from .llama_cpp.command_line import Parameter, translate
from .main import INTERRUPTED
from .output import PipeClosedError, notice, result
from .ranks import for_this_rank

_HOMES = {
    **{
        name: f"{name}:{name}"
        for name in ("run", "embed", "plan", "graph", "check", "bench", "perplexity", "quantize", "serve")
    },
    "pull": "models.commands:pull",
    "list": "models.commands:list_models",
    "rm": "models.commands:rm",
    "devices": "devices:devices",
}
_PIPE_CLOSED, _MISUSED = 141, 2
_NO_THREAD = "can't start new thread"


def dispatch(arguments: Sequence[str]) -> int:
    """The exit status."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: notice(f"warning: {' '.join(str(message).splitlines())}")
            return _run_for_this_rank(list(arguments))
    except click.ClickException as error:
        message, command = error.format_message(), " ".join(["seamline", *_command_in(arguments)])
        notice(f"error: {message}{'' if message.endswith(('.', '?')) else '.'} See `{command} --help`.")
        return _MISUSED
    except click.exceptions.Exit as ending:
        return ending.exit_code
    except KeyboardInterrupt:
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


def _command_in(arguments: Sequence[str]) -> list[str]:
    return [name for name in arguments[:1] if name in _HOMES]


def _command_named(name: str) -> Command:
    command: Command = resolve_name(f"{__package__}.{_HOMES[name]}")
    return command


def _run_for_this_rank(arguments: list[str]) -> int:
    if not _command_in(arguments):
        return _parse_and_run(arguments or ["--help"], list(map(_command_named, _HOMES)))
    name, *rest = arguments
    with for_this_rank(_command_named(name)) as command:
        parameters = {
            flag: Parameter(str(option.name), not option.is_flag, option.multiple)
            for option in command.params
            if isinstance(option, click.Option)
            for flag in (*option.opts, *option.secondary_opts)
        }
        return _parse_and_run([name, *translate(rest, parameters, name)], [command])


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in their own order, not the alphabet's


def _print_version(context: click.Context, _: click.Parameter, asked: bool) -> None:
    if asked:
        from ..engine.cluster.identity import version

        result(f"seamline {version()}")
        context.exit()


def _parse_and_run(arguments: list[str], commands: Sequence[Command]) -> int:
    parser = _Commands(
        commands=commands,
        params=[click.Option(["--version"], is_flag=True, callback=_print_version, help="Print the version.")],
        help="Compile a language model for this machine, and run it.",
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    with parser.make_context("seamline", arguments) as context:  # click's `main` would print a line at Ctrl-C
        parser.invoke(context)
    return 0
