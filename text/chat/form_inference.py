"""Finds the form of a template's tool calls: the text around the words of probes becomes its patterns."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...formats import record
from ..tool_calls.call_forms import (
    CallForm,
    JsonArguments,
    JsonCall,
    Layout,
    LiteralArguments,
    TaggedArguments,
    TaggedValue,
)
from ..tool_calls.conventions import NAMED_ID, call_id
from ..tool_calls.parameter_types import type_of
from ..tool_calls.patterns import ID, INDEX, KEY, NAME, atoms, common_start, leading_space, markers_in, trigger
from ..tool_calls.reply_format import ReplyFormat
from ..tool_calls.reply_parser import ReplyParser
from ..tool_calls.tools import read_toolbox
from .layout_inference import after_thinking
from .probes import CALL_ID, OTHER_TOOL, SAMPLES, TOOL, VALUE, Probes, call, tool

_FIRST, _SECOND = "probe_string", "probe_second"
_PAIR = {_FIRST: VALUE, _SECOND: VALUE}
"""Not in the order of the alphabet."""
_OTHER_ID = "probe0001"
_CODE = "  if a < b:\n\tprint(\"é\", '\\n') & 1\n"
_TRIALS: tuple[dict[str, Any], ...] = (
    {_FIRST: _CODE, _SECOND: "007"} | {key: value for key, value in SAMPLES.items() if value not in (VALUE, None)},
    {},
)
_TYPED_TOOLS = [tool(TOOL, {key: type_of(value) for key, value in _TRIALS[0].items()}), tool(OTHER_TOOL, {})]
_LITERAL = re.compile(rf"([({{])(probe_\w+)(\s*[:=]\s*)(\S+?){VALUE}\4(,\s*)probe_\w+\3\4{VALUE}\4([)}}])")
_LONGEST_PATTERN = 400


@record
class _Body:
    kind: JsonArguments | JsonCall | LiteralArguments | TaggedArguments
    start: int
    end: int


def infer_form(probes: Probes, layout: Layout) -> CallForm | None:
    """A guess, until it has passed `round_trips`."""
    one = _written(probes, layout, call(_PAIR))
    if not probes.prompt or one.count(VALUE) != 2 or len(one) > 4 * _LONGEST_PATTERN:
        return None
    body = _json(one) or _literal(one) or _tagged(one, probes, layout)
    if body is None:
        return None
    start, end, between = _pattern(one[: body.start]), _pattern(one[body.end :]), None
    two = _written(probes, layout, call(_PAIR), call(_PAIR, OTHER_TOOL, _OTHER_ID))
    if two.count(VALUE) == 4 and (first := _again(body, one, two, 0)) and (second := _again(body, one, two, first[1])):
        between = _pattern(two[first[1] : second[0]])
        end = max(end, _pattern(two[second[1] :]), key=len)  # it may close only a list of several
    if NAME not in start and not isinstance(body.kind, JsonCall):
        start, between = start.replace(ID, NAMED_ID), between and between.replace(ID, NAMED_ID)
    if between and any(token in between for token in probes.ends):
        between = None
    form = CallForm((start,), body.kind, between, end)
    is_found = trigger(start) or layout.answer_openers or (isinstance(body.kind, JsonCall) and not start.strip())
    is_named = NAME in start or isinstance(body.kind, JsonCall)
    is_plain = all(len(each) <= _LONGEST_PATTERN and VALUE not in each for each in form.patterns)
    return form if is_found and is_named and is_plain and not any(token in start for token in probes.ends) else None


def round_trips(form: CallForm, probes: Probes, layout: Layout) -> bool:
    """Whether calls that the template prints are read back as they were."""
    trials = list(zip((TOOL, OTHER_TOOL), _TRIALS, (CALL_ID, _OTHER_ID), strict=True))
    calls = [call(arguments, name, call_id(form, name, 0) or identity) for name, arguments, identity in trials]
    for some in [calls] if form.between else [calls[:1], calls[1:]]:
        parser = ReplyParser(ReplyFormat(read_toolbox(_TYPED_TOOLS, None, None), form, layout))
        parser.push(_written(probes, layout, *some))
        parser.finish()
        whole = parser.whole()
        read = [{"name": each.name, "arguments": json.loads(each.arguments)} for each in whole.tool_calls]
        if whole.content or read != [each["function"] for each in some]:
            return False
    return True


def _written(probes: Probes, layout: Layout, *calls: Mapping[str, Any]) -> str:
    return after_thinking(probes.turn(tool_calls=list(calls)), probes, layout)


def _pattern(text: str) -> str:
    text = re.sub(f"{CALL_ID}|{_OTHER_ID}", ID, re.sub(f"{TOOL}|{OTHER_TOOL}", NAME, text))
    return "".join(INDEX if atom in ("0", "1", "2") else atom for atom in atoms(text))


def _again(body: _Body, one: str, two: str, position: int) -> tuple[int, int] | None:
    """The place of the next body in the text of two calls. Only names, ids and indices differ from the first."""
    parts = re.split(rf"{TOOL}|{CALL_ID}|\b[01]\b", one[body.start : body.end])
    found = re.compile(r"\w+".join(map(re.escape, parts))).search(two, position)
    return found.span() if found else None


def _objects(text: str) -> Iterator[tuple[dict[str, Any], int, int]]:
    for brace in re.finditer("{", text):
        with suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
            yield value, brace.start(), end


def _json(text: str) -> _Body | None:
    objects = list(_objects(text))
    arguments = next((_Body(JsonArguments(), start, end) for value, start, end in objects if value == _PAIR), None)
    if arguments is None:
        return None
    for value, start, end in objects:
        names, holders = ([key for key, each in value.items() if each == wanted] for wanted in (TOOL, _PAIR))
        if names and holders:
            head, padding = _pattern(text[start : arguments.start]), leading_space(text[arguments.end :])
            if NAME not in head:  # a stream needs the name first
                head = f'{{"{names[0]}": "{NAME}", "{holders[0]}": '
            return _Body(JsonCall(head, names[0], holders[0], padding), start, end)
    return arguments


def _literal(text: str) -> _Body | None:
    if not (found := _LITERAL.search(text)):
        return None
    opener, key, equals, quote, comma, closer = found.groups()
    kind = LiteralArguments(opener + closer, equals, comma, "" if quote in "'\"" else quote, is_sorted=key != _FIRST)
    return _Body(kind, *found.span())


def _tagged(text: str, probes: Probes, layout: Layout) -> _Body | None:
    def keyed(part: str) -> str:
        return re.sub("|".join(_PAIR | SAMPLES), KEY, part)

    before, between, after = map(keyed, text.split(VALUE))
    closer = common_start(between, after)
    if KEY in closer:  # it ends with the tag that names the key
        closer = closer[: closer.index(KEY) + len(KEY) + 1]
    opener = between.removeprefix(closer)
    if KEY not in opener or not before.endswith(opener) or not trigger(closer) or not markers_in(after[len(closer) :]):
        return None
    head, _, middle = opener.partition(KEY)
    # What stands between a key and its value may name the type.
    typed = _written(probes, layout, call(SAMPLES))
    by_middle = {middle: ["string"]}
    for key, value in list(SAMPLES.items())[1:]:
        printed = "".join(atoms(typed.partition(key)[2])[: len(atoms(middle))])
        by_middle.setdefault(printed if len(printed) and printed[-1] == middle[-1] else middle, []).append(
            type_of(value)
        )
    values = [TaggedValue(tuple(types), head + KEY + each, closer) for each, types in by_middle.items()]
    # Text that holds markup may be wrapped once more.
    wrapped = keyed(_written(probes, layout, call({_FIRST: f"<{VALUE}>"}))).partition(opener)[2].partition(closer)[0]
    wrapping, found, unwrapping = wrapped.partition(f"<{VALUE}>")
    if found and wrapping and unwrapping:
        values.append(replace(values[0], types=("string",), opener=opener + wrapping, closer=unwrapping + closer))
    item = re.match(rf"{re.escape(middle + head)}(\w+)", typed.partition("probe_array")[2])
    start, end = len(before) - len(opener), len(text) - len(after) + len(closer)
    return _Body(TaggedArguments(tuple(values), item[1] if item else ""), start, end)
