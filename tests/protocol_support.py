"""What the tests of Messages and Responses share."""

import json

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
PATCH = 'a "line"\n\tand \\ 😀'
_REST_OF_PATCH = ['"\\n\\tand \\\\ \\ud8', "3d", '\\ude00"}}\n</tool_call>']  # cut inside escapes
SCRIPTS = {
    "=": ['<tool_call>\n{"name": "files.patch", "arguments": {"inp', 'ut": "a \\"line\\', *_REST_OF_PATCH],
    "~": ['<tool_call>\n{"name": "weather", "arguments": {"a": 1, "city": "Os', '\nlo"}}\n</tool_call>'],
    "+": ['<tool_call>\n{"name": "tool_search", "arguments": {"query": "rain"}}\n</tool_call>'],
}
CLOSING = {"logit_bias": {ord("}") - ord("!"): 5}}  # a grammar takes the model off its script


def cue(character):
    """Fields that make the scripted model say what follows this character."""
    return {"chat_template_kwargs": {"cue": character}}


def named_events(response):
    """Those of a stream, each of which must be named by its type."""
    assert response.status_code == 200, response.text
    pairs = [event.split("\n") for event in response.text.split("\n\n")[:-1]]
    events = [json.loads(data.removeprefix("data: ")) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {event['type']}" for event in events]
    return events


def ignored(response):
    return set(filter(None, response.headers.get("x-seamline-ignored", "").split(", ")))
