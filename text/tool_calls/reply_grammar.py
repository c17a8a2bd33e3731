"""The grammar of a whole reply, in llguidance's Lark dialect: thinking, and then an answer or calls."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from .call_forms import JsonCall
from .lark_rules import TEXT, Rules, either, optional, plain_start, quoted
from .patterns import leading_space
from .reply_format import ReplyFormat

_GAP = r"/[ \n]{1,3}/?"
_PROSE = r"/\s*([^{\s](?s:.*))?/"


def answer_rules(schema: Mapping[str, Any] | None, strict: bool, lark: str | None) -> str | None:
    """Rules that define `answer`: JSON of a schema, or the language of a whole Lark grammar."""
    if lark is not None:
        return f"answer: %lark {{\n{lark}\n}}"
    if schema is None:
        return None
    from ..grammars.json_rule import json_rule

    return f"answer: {json_rule(schema, 'The schema', strict)}"


def reply_grammar(reply: ReplyFormat, answer: str | None, space_prefix: bool) -> str | None:
    """None if the reply is free. `space_prefix` allows the space that SentencePiece begins a text with."""
    if answer is None and not reply.toolbox.needs_grammar:
        return None
    grammar = _ReplyGrammar(reply, has_answer=answer is not None)
    start = grammar.start('" "?' if space_prefix else "")
    lines = [f"start: {start}", *grammar.lines, *([answer] if answer and not reply.toolbox.forced else [])]
    # llguidance chooses the tokens for text without a choice, and would split a marker that begins like another.
    if reply.layout.answer_openers or not isinstance(reply.form.body, JsonCall):
        lines.append('%llguidance {"no_forcing": true}')
    return "\n".join(lines)


class _ReplyGrammar(Rules):
    def __init__(self, reply: ReplyFormat, has_answer: bool) -> None:
        super().__init__(reply)
        self._is_free = not has_answer and not reply.toolbox.forced
        self._closers = [reply.shown(closer) for closer in reply.layout.answer_closers]

    def start(self, space: str) -> str:
        reply, text = self.reply, TEXT
        opener, closer = map(reply.shown, reply.think_tags)
        thought, rest = self.until(TEXT, closer)
        thinking = f"{thought} {self.literal(rest)} {self._body(TEXT, _GAP)}"
        if reply.is_thinking:
            return thinking
        if reply.is_answering:
            return self._body(TEXT, space, is_answering=True)
        if not (reply.may_think or self._is_free):
            return self._body(TEXT, space)
        lead = f"{space} {quoted(reply.layout.lead)}?" if reply.layout.lead else space
        opening = f"{lead} {self.literal(opener)}"
        if self._is_free and not reply.layout.answer_openers and (plain := plain_start(opener)):
            # A reply that opens the tag must not also count as free text, where a call's start would force one.
            tag = self.lexeme(f"{lead} {quoted(plain)}")
            opening = f"{tag} {self.literal(opener.removeprefix(plain))}"
            text = self.lexeme(f"{TEXT} & ~({tag} {TEXT})")
        skipping = f"| {self.literal(closer)} {self._body(TEXT, _GAP)}" if reply.layout.may_skip else ""
        return f"{self._body(text, space)} | {opening} {thinking} {skipping}"

    def _body(self, text: str, space: str, is_answering: bool = False) -> str:
        """What follows the thinking, or stands in its place."""
        reply, starts = self.reply, self.reply.form.starts
        openers = [] if is_answering else [reply.shown(opener) for opener in reply.layout.answer_openers]
        gap = _GAP if any(map(leading_space, (*starts, *openers))) else space
        if reply.toolbox.forced:
            return self.rule(f"{self._closing() if is_answering else ''} {gap} {self._calls}")
        calls = [f"{gap} {self._calls}"] if reply.toolbox.callable and not is_answering else []
        if not self._is_free:
            answer = f"answer {optional(self._closing())}"
        elif openers or all(map(reply.is_found_in_text, starts)) or is_answering:
            answer, calls = self._free_text(text), calls if openers else []
        else:
            answer, calls = self._free_text(self.lexeme(f"{text} & {_PROSE}")), [f"{_GAP} {self._calls}"]
        if openers:
            answer = f"{gap} {either(self.literal(opener.lstrip()) for opener in openers)} {answer}"
        elif not self._is_free:
            answer = f"{space} {answer}"
        return self.rule(" | ".join([answer, *calls]))

    def _closing(self) -> str:
        return either(map(self.literal, self._closers)) if self._closers else ""

    def _free_text(self, text: str) -> str:
        """Any `text`, but whatever starts a call must go on as one."""
        reply, choices = self.reply, [text]
        for start in filter(reply.is_found_in_text, (*reply.form.starts, *reply.form.slips)):
            found, rest = self.until(text, reply.shown(start))
            choices.append(f"{found} {self._call(rest)} {self._more_calls}")
        for closer in self._closers:
            found, rest = self.until(text, closer)
            calls = f"({_GAP} {self._calls})?" if reply.layout.answer_openers else ""
            choices.append(f"{found} {self.literal(rest)} {calls}")
        return either(choices)

    @cached_property
    def _calls(self) -> str:
        first = either(self._call(self.reply.shown(start).lstrip()) for start in self.reply.form.starts)
        return self.rule(f"{first} {self._more_calls}")

    @cached_property
    def _more_calls(self) -> str:
        form = self.reply.form
        more = f"{self._call(self.reply.shown(form.between))}*" if form.between and self.reply.toolbox.parallel else ""
        end = self.reply.shown(form.end)
        return f"{more} {self.literal(end.rstrip())} {optional(self.literal(end.removeprefix(end.rstrip())))}"

    def _call(self, start: str) -> str:
        body, lead, tail = self.reply.form.body, "", ""
        if isinstance(body, JsonCall):
            before = start.removesuffix("[")
            # SentencePiece puts a space after a control token.
            lead, start = (f'{self.literal(before)} " "?', "[") if before != start else ("", start)
            start, tail = start + body.head, self.literal(body.padding + "}")
        calls = (f"{self.literal(start, name)} {arguments}" for name, arguments in self._arguments.items())
        return self.rule(f"{lead} {either(calls)} {tail}")

    @cached_property
    def _arguments(self) -> dict[str, str]:
        from .argument_grammar import arguments_rule

        return {name: arguments_rule(self, function) for name, function in self.reply.toolbox.callable.items()}
