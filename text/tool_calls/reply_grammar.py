"""The grammar of a whole reply, in llguidance's Lark dialect: thinking, and then an answer or calls."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ..grammars.json_rule import json_rule
from .call_forms import ARGS, CALL_ID
from .reply_format import ReplyFormat

_TERMINALS = ("TEXT: /(?s:.*)/", r"GAP: /[ \n]{1,2}/")


def answer_rules(schema: Mapping[str, Any] | None, strict: bool, lark: str | None) -> str | None:
    """Rules that define `answer`: JSON of a schema, or the language of a whole Lark grammar."""
    if lark is not None:
        return f"answer: %lark {{\n{lark}\n}}"
    return None if schema is None else f"answer: {json_rule(schema, 'The schema', strict)}"


def reply_grammar(reply: ReplyFormat, answer: str | None, leading_space: bool) -> str | None:
    """None if the reply is free. `leading_space` allows the one that SentencePiece begins a text with."""
    toolbox = reply.toolbox
    if answer is None and not toolbox.needs_grammar:
        return None
    opener, closer = reply.think_tags
    rules = [*_TERMINALS, _text_until("thought", reply, closer), *(_call_rules(reply) if toolbox.callable else ())]
    space = '" "? ' if leading_space else ""
    opening = space + _marker(reply, opener)
    if answer is None and not toolbox.forced:
        untagged = "TEXT"
        if opener not in reply.control_ids:
            # A reply that opens the tag must not also count as free text, where a call's opener would force one.
            rules.append(f"OPENING: {opening}")
            opening, untagged = "OPENING", "TEXT & ~(OPENING TEXT)"
        rules += [
            f"UNTAGGED: {untagged}",
            *_free_text("direct", "UNTAGGED", reply),
            *_free_text("later", "TEXT", reply),
        ]
        start = f"direct | {opening} thought later"
    else:
        body = "calls" if toolbox.forced else "(answer | calls)" if toolbox.callable else "answer"
        rules += [f"direct: {space}{body}", f"later: GAP? {body}", *([answer] if answer and not toolbox.forced else [])]
        start = f"direct | {opening} thought later" if reply.may_think else "direct"
    return "\n".join([f"start: {'thought later' if reply.is_thinking else start}", *rules])


def _free_text(rule: str, text: str, reply: ReplyFormat) -> Iterator[str]:
    """Any `text`, but whatever opens a call must go on as one."""
    if reply.form.bare:
        yield rf"{rule.upper()}_PROSE: {text} & /\s*([^{{\s](?s:.*))?/"
        yield f"{rule}: {rule.upper()}_PROSE | GAP? calls"
        return
    opened = {f"{rule}_{index}": opener for index, opener in enumerate(reply.form.openers)}
    yield from (_text_until(name, reply, opener, text) for name, opener in opened.items())
    yield f"{rule}: {text} | ({' | '.join(opened)}) after_opener"


def _call_rules(reply: ReplyFormat) -> Iterator[str]:
    form, toolbox = reply.form, reply.toolbox
    opener = _marker(reply, form.openers[0])

    def repeated(rule: str) -> str:
        return f"({rule})*" if toolbox.parallel else ""

    for index, (name, function) in enumerate(toolbox.callable.items()):
        parameters, strict = {"type": "object", **function["parameters"]}, function.get("strict", False)
        # An agent passes on tools that others wrote, and their mistakes do no harm until a call needs a grammar.
        rule = json_rule(parameters, f"The schema of the tool {name}", strict, forgiving=not strict)
        yield f"arguments_{index}: {rule}"
        if form.body == "named":
            identity = f"({_marker(reply, CALL_ID)} /[A-Za-z0-9]{{9}}/)?" if CALL_ID in reply.control_ids else ""
            yield f"call_{index}: {json.dumps(name)} {identity} {_marker(reply, ARGS)} arguments_{index}"
        else:
            head = json.dumps(f'{{"name": "{name}", "{form.arguments_key}": ')
            yield f'call_{index}: {head} arguments_{index} "}}"'
    yield f"call: {' | '.join(f'call_{index}' for index in range(len(toolbox.callable)))}"
    padding = json.dumps(form.padding) if form.padding else ""
    if form.body == "list":
        yield 'after_opener: " "? "[" call ' + repeated('", " call') + ' "]"'
    elif form.bare:
        yield "after_opener: call " + repeated('"; " call')
    else:
        yield f"enclosed: {padding} call {f'{padding} {_marker(reply, form.closer)}' if form.closer else ''}"
        yield f"after_opener: enclosed {repeated(f'{padding} {opener} enclosed')}"
    if form.bare:
        opener = f"{opener}?" if form.openers[0] in reply.control_ids else ""
    yield f"calls: {opener} after_opener"


def _marker(reply: ReplyFormat, marker: str) -> str:
    return f"<[{reply.control_ids[marker]}]>" if marker in reply.control_ids else json.dumps(marker)


def _text_until(rule: str, reply: ReplyFormat, marker: str, text: str = "TEXT") -> str:
    return f"{rule}{'' if marker in reply.control_ids else '[lazy]'}: {text} {_marker(reply, marker)}"
