"""`seamline run`"""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..errors import OptionError
from ..options import Options
from .command import argument, command, flag, takes_model
from .llama_cpp.table import listed_files, spellings_of
from .output import notice

if TYPE_CHECKING:
    from ..engine.llm import LLM


@command
@takes_model
@argument("text", "[PROMPT]", "Piped text follows it. With neither: a conversation.", required=False)
@flag("prompt", str, "The prompt, with stdin left alone.", *spellings_of("--prompt"))
@flag("file", str, "Read the prompt from this file.", *spellings_of("--file"))
@flag("system", str, "The system message.", *spellings_of("--system-prompt"))
@flag("system_file", str, "Read the system message from this file.", *spellings_of("--system-prompt-file"))
@flag("image", list[str], "A picture to go before the prompt. Repeatable.", *spellings_of("--image"))
@flag("raw", bool, "Continue the text, with no chat template.", *spellings_of("--raw"))
@flag("converse", bool, "On a terminal, go on talking after the prompt.", *spellings_of("--conversation"))
@flag("single_turn", bool, "End the conversation after one reply.", *spellings_of("--single-turn"))
@flag("history", bool, "Keep what is typed in a conversation for later ones.", "--history/--no-history", default=True)
@flag("parse_special", bool, "Read spellings of control tokens as the tokens.", "--parse-special/--no-parse-special")
@flag("escape", bool, r"Read \n, \t, \xNN and the like as escapes.", "--escape/--no-escape", "-e")
def run(
    model: str,
    options: Options,
    sampling: dict[str, Any],
    thinking: dict[str, Any],
    text: str | None,
    prompt: str | None,
    file: str | None,
    system: str | None,
    system_file: str | None,
    image: list[str] | None,
    raw: bool,
    converse: bool,
    single_turn: bool,
    history: bool,
    parse_special: bool,
    escape: bool,
) -> None:
    """Stream a reply to a prompt, or hold a conversation."""
    from ..engine.batching.generation import check_sampling
    from ..engine.conversation import Conversation
    from ..engine.embedding.model import predicting
    from ..engine.llm import batcher_of
    from ..engine.loading import load_for_text
    from .prompts import file_text, given_prompt, image_part, on_a_terminal, unescape, with_images
    from .terminal import display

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
            from .terminal import loop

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
