"""`seamline run`"""

import sys
import time
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import ContextFullError, OptionError
from ..options import Options
from .flags import ModelArgument, shared_flags
from .output import notice, result

if TYPE_CHECKING:
    from ..engine.batching.replies import ReplyStream
    from ..engine.llm import LLM


@shared_flags
def run(
    model: ModelArgument,
    options: Options,
    sampling: dict[str, Any],
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", help="Without one, or a pipe: a conversation.")
    ] = None,
    file: Annotated[str | None, typer.Option("--file", "-f", help="Read the prompt from this file.")] = None,
    system: Annotated[str | None, typer.Option("--system-prompt", "-sys", help="The system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", "-no-cnv", help="Continue the text, with no chat template.")] = False,
) -> None:
    """Stream a reply to a prompt, or hold a conversation."""
    from ..engine.batching.generation import check_sampling
    from ..engine.loading import load_for_text as load

    check_sampling(sampling)
    text = _given_prompt(prompt, file)
    if raw and text is None:
        raise OptionError("--raw continues one text. Give it with -p, -f or a pipe.")
    if raw and (system is not None or options.chat_template_file):
        raise OptionError("--raw uses no chat template. Leave out -sys and --chat-template-file, or --raw.")
    opening = [] if system is None else [{"role": "system", "content": system}]
    with load(model, **vars(options)) as llm:
        for choice in llm.plan.choices:
            notice(f"note: {choice}")
        if text is None:
            _converse(llm, opening, sampling)
        elif not _show(llm._begin(text if raw else [*opening, {"role": "user", "content": text}], sampling), llm):
            raise KeyboardInterrupt


def _given_prompt(prompt: str | None, file: str | None) -> str | None:
    from ..engine.text_files import read_text, read_text_file

    if prompt is not None and file is not None:
        raise OptionError("-p and -f both give the prompt. Use one of them.")
    if prompt is not None or (file is None and sys.stdin and sys.stdin.isatty()):
        return prompt
    if file is None:
        text = read_text(sys.stdin.buffer, "The piped prompt") if sys.stdin else ""
    else:
        text = read_text_file(file, "-f")
    if not text.strip():
        raise OptionError("The prompt is empty. Give one with -p, or run in a terminal for a conversation.")
    return text.removesuffix("\n")  # editors and `echo` add it


def _show(generation: "ReplyStream", llm: "LLM") -> bool:
    """False if Ctrl-C stopped the reply."""
    start, first, finished = time.perf_counter(), None, False
    with suppress(KeyboardInterrupt), closing(generation):
        for piece in generation:
            first = first or (time.perf_counter(), len(generation.reply().tokens))
            result(piece, end="")
        finished = True
    result("")
    reply, end = generation.reply(), time.perf_counter()
    if reply.finish_reason == "length" and reply.prompt_tokens + len(reply.tokens) > llm.plan.context:
        notice(f"note: the reply stops here because the context of {llm.plan.context} is full. Raise it with -c.")
    if first:
        cached = f" ({reply.cached_tokens} cached)" if reply.cached_tokens else ""
        later = len(reply.tokens) - first[1]
        speed = f", {later / (end - first[0]):.1f} a second" if later else ""
        prompt = f"{_tokens(reply.prompt_tokens)}{cached} in {first[0] - start:.2f} s"
        notice(f"[prompt: {prompt}; reply: {_tokens(len(reply.tokens))}{speed}]")
    return finished


def _tokens(count: int) -> str:
    return f"{count} token{'s' * (count != 1)}"


def _converse(llm: "LLM", opening: list[dict[str, str]], sampling: dict[str, Any]) -> None:
    from ..engine.conversation import Conversation

    conversation = Conversation(llm, opening, sampling)
    notice("Ctrl-C stops a reply. Ctrl-D ends the conversation.")
    with suppress(ImportError):
        import readline  # noqa: F401 - it gives input() line editing
    while True:
        try:
            text = input("> " if sys.stdout.isatty() else "")
        except EOFError:
            notice("")
            return
        if not text.strip():
            continue
        try:
            generation, dropped = conversation.ask(text)
        except (ContextFullError, OptionError) as error:
            notice(f"error: {error}")
            continue
        if dropped:
            turns = "turn was" if dropped == 1 else f"{dropped} turns were"
            notice(f"note: the context is full, so the oldest {turns} dropped.")
        _show(generation, llm)
        conversation.record(generation.reply().text)
