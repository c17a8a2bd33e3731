"""`seamline run`"""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import OptionError
from ..options import Options
from .flags import ModelArgument, shared_flags
from .llama_cpp.table import listed_files, spellings_of
from .output import notice

if TYPE_CHECKING:
    from ..engine.llm import LLM


def _flag(name: str, help: str) -> Any:
    return typer.Option(*spellings_of(name), help=help)


@shared_flags
def run(
    model: ModelArgument,
    options: Options,
    sampling: dict[str, Any],
    thinking: dict[str, Any],
    text: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="Piped text follows it. With neither: a conversation.")
    ] = None,
    prompt: Annotated[str | None, _flag("--prompt", "The prompt, with stdin left alone.")] = None,
    file: Annotated[str | None, _flag("--file", "Read the prompt from this file.")] = None,
    system: Annotated[str | None, _flag("--system-prompt", "The system message.")] = None,
    system_file: Annotated[str | None, _flag("--system-prompt-file", "Read the system message from this file.")] = None,
    image: Annotated[list[str] | None, _flag("--image", "A picture to go before the prompt. Repeatable.")] = None,
    raw: Annotated[bool, _flag("--raw", "Continue the text, with no chat template.")] = False,
    converse: Annotated[bool, _flag("--conversation", "On a terminal, go on talking after the prompt.")] = False,
    single_turn: Annotated[bool, _flag("--single-turn", "End the conversation after one reply.")] = False,
    history: Annotated[
        bool, typer.Option("--history/--no-history", help="Keep what is typed in a conversation for later ones.")
    ] = True,
    parse_special: Annotated[
        bool, typer.Option("--parse-special/--no-parse-special", help="Read spellings of control tokens as the tokens.")
    ] = False,
    escape: Annotated[
        bool, typer.Option("--escape/--no-escape", "-e", help=r"Read \n, \t, \xNN and the like as escapes.")
    ] = False,
) -> None:
    """Stream a reply to a prompt, or hold a conversation."""
    from ..engine.batching.generation import check_sampling
    from ..engine.conversation import Conversation
    from ..engine.embedding.model import predicting
    from ..engine.llm import batcher_of
    from ..engine.loading import load_for_text
    from .prompts import file_text, given_prompt, image_part, on_a_terminal, unescape, with_images
    from .terminal import display, loop

    read: Callable[[str], str] = unescape if escape else str
    if "stop" in sampling:
        sampling["stop"] = list(map(read, sampling["stop"]))
    check_sampling(sampling)
    if system_file is not None:
        if system is not None:
            raise OptionError("-sys and -sysf both give the system message. Use one of them.")
        system = file_text(system_file, "-sysf")
    if raw and (system is not None or options.chat_template_file):
        raise OptionError("--raw uses no chat template. Leave out -sys and --chat-template-file, or --raw.")
    if raw and thinking:
        raise OptionError("--raw uses no chat template. Leave out the flags for thinking and templates, or --raw.")
    if raw and converse:
        raise OptionError("--raw continues one text, and holds no conversation. Leave out -cnv and -i, or --raw.")
    if raw and image:
        raise OptionError("--raw uses no chat template, which is what places an image. Leave out --image, or --raw.")
    images = [image_part(path) for each in image or () for path in listed_files(each)]
    if images and options.mmproj is False:
        raise OptionError("--image needs a projector, and --no-mmproj forbids one. Use one of them.")
    if images and options.mmproj is None:
        options = replace(options, mmproj=True)
    text = given_prompt(text, prompt, file, escape)
    if raw and text is None:
        raise OptionError("--raw continues one text. Give it after the model, or with -p, -f or a pipe.")
    if converse and not on_a_terminal():
        notice("note: -cnv and -i hold a conversation only on a terminal, so there is one reply.")
    opening = [] if system is None else [{"role": "system", "content": read(system)}]
    keywords = sampling | thinking | ({"parse_special": True} if parse_special else {})
    with load_for_text(model, **vars(predicting(options))) as llm:
        batcher_of(llm)  # under --pooling it refuses now, and not once a question has been typed
        for choice in llm.plan.choices:
            notice(f"note: {choice}")
        conversation = Conversation(llm, opening, keywords, as_events=display.is_terminal(sys.stdout))
        if text is None or (converse and on_a_terminal()):
            loop.converse(conversation, text, read, single_turn, history, images)
            return
        question: dict[str, Any] = {"role": "user", "content": with_images(images, text)}
        stream = conversation.begin(text if raw else [*opening, question], keywords)
        if raw and not parse_special:  # only now is the text known to be short enough to search
            _note_marker(text, llm)
        if not display.show(stream, llm.plan.context):
            raise KeyboardInterrupt


def _note_marker(text: str, llm: "LLM") -> None:
    if marker := next((each for each in llm.tokenizer._markers.control.ids if each in text), None):
        notice(f"note: {marker} in the prompt is read as plain text. --parse-special makes it the control token.")
