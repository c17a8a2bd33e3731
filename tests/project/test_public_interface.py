"""Holds the public names, signatures, flags, routes and JSON keys to public_interface.txt.

`UPDATE_INTERFACE=1 pytest tests/project/test_public_interface.py` adds new lines to it. It never takes one away.
"""

import inspect
import json
import os
import re
from contextlib import redirect_stdout
from dataclasses import fields, is_dataclass
from io import StringIO
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import seamline
import seamline.graph
import seamline.models
from seamline.cli.main import execute
from seamline.engine.chat_turn import TURN_KEYWORDS
from seamline.engine.keywords.reply_keywords import REPLY_KEYWORDS
from seamline.options import Options
from seamline.server.routes import ROUTES
from seamline.text import Sampling

ROOT = Path(__file__).resolve().parents[2]
LIST = Path(__file__).with_name("public_interface.txt")
MEMBERS = {
    "LLM": "__enter__ achat astream astream_events chat close generate generate_many logits memory plan read stream "
    "stream_events tokenizer",
    "ToolCall": "arguments id index name",
    "Plan": "batch choices context fits to_dict warnings why",
    "Profile": "to_dict write_trace",
    "Program": "__call__ __enter__ close memory plan",
    "Node": "__abs__ __add__ __ge__ __gt__ __le__ __lt__ __matmul__ __mul__ __neg__ __pow__ __radd__ __rmul__ __rsub__ "
    "__rtruediv__ __sub__ __truediv__ inputs layer name op shape type",
    "Op": "evaluate infer name",
    "Params": "feed_forward_width flag flags head_size heads integer kv_heads layers norm_eps number original_context "
    "rope width window with_defaults with_values",
    "Step": "context note output_rows positions tokens",
    "Weights": "__contains__ __getitem__ bias blocks get ignore index shaped",
    "DType": "name",
    "Graph": "nodes outputs",
}
"""Of these classes only some members are public. Of the others, all that have no leading underscore."""
CONSTRUCTED_BY_USERS = {"Builder", "Checkpoint", "Rotary", "Source", "Symbol", "TensorType"}
UNLISTED_FLAGS = (
    "-m",
    "--model",
    "-hf",
    "--hf-repo",
    "-cb",
    "--cont-batching",
    "-kvu",
    "--kv-unified",
    "--jinja",
    "--metrics",
)
"""--help does not show them."""
KEYED_BY_TOKENS = ".choices[].logprobs.top_logprobs[]"


def signature_lines(name, function):
    """A line to each parameter, so that a new one is an addition. One that can be given by position has its place."""
    yield f"{name}()"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(parameters, 1):
        positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        text = str(parameter.replace(annotation=parameter.empty))
        text = re.sub(r"<function (\w+) at \w+>", r"\1", text)
        yield f"{name}({place}: {text})" if positional else f"{name}({text})"


def class_lines(name, kind):
    if issubclass(kind, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in kind.__bases__)
        return
    if kind.__name__ in CONSTRUCTED_BY_USERS:
        yield from signature_lines(name, kind.__init__)
    present = {*dir(kind), *getattr(kind, "__annotations__", ())}
    present |= {field.name for field in fields(kind)} if is_dataclass(kind) else set()
    public = set(MEMBERS.get(kind.__name__, "").split()) or {each for each in present if not each.startswith("_")}
    for member in public & present:
        value = getattr(kind, member, None)
        yield from signature_lines(f"{name}.{member}", value) if inspect.isfunction(value) else [f"{name}.{member}"]


def python_lines(**_):
    for module in (seamline, seamline.graph, seamline.models):
        for export in module.__all__:
            name, value = f"{module.__name__}.{export}", getattr(module, export)
            yield from signature_lines(name, value) if inspect.isfunction(value) else [name]
            yield from class_lines(name, value) if inspect.isclass(value) else ()
    yield from (f'seamline.graph.DTYPES["{name}"]' for name in seamline.graph.DTYPES)


def keyword_lines(**_):
    yield from (f"option {field.name}={field.default!r}" for field in fields(Options))
    yield from (f"sampling {field.name}" for field in fields(Sampling) if f"`{field.name}`" in manual("text.md"))
    yield from (f"chat {name}" for name in (*TURN_KEYWORDS, *REPLY_KEYWORDS))
    sources = [
        path for path in ROOT.glob("[a-z]*/**/*.py") if path.relative_to(ROOT).parts[0] not in ("tests", "build")
    ]
    for source in sources:
        yield from (f"variable {name}" for name in re.findall(r'"(SEAMLINE_[A-Z_]+)"', source.read_text("utf-8")))


def manual(page):
    return (ROOT / "docs" / page).read_text("utf-8")


def printed(*arguments):
    with redirect_stdout(StringIO()) as out:
        assert execute(list(map(str, arguments))) == 0
    return out.getvalue()


def flag_lines(**_):
    yield from re.findall(r"--\w+", printed("--help").partition("Commands:")[0])
    yield from (f"any command {flag}" for flag in UNLISTED_FLAGS if printed("run", flag, "x", "--help"))
    for command in re.findall(r"^  (\w+)", printed("--help").partition("Commands:")[2], re.MULTILINE):
        yield command
        for names in re.findall(r"^  (-\S.*?)(?:  |$)", printed(command, "--help"), re.MULTILINE):
            yield from (f"{command} {flag}" for flag in re.findall(r"(?<![\w-])--?[a-zA-Z][\w-]*", names))


def key_paths(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")
    elif isinstance(value, dict) and path != KEYED_BY_TOKENS:
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from key_paths(item, f"{path}.{key}")


def json_lines(tiny, tmp_path, **_):
    (tmp_path / "text").write_text("Some text to score.")
    for command, *flags in (
        ("plan", "--devices", "sim", "--why", "attention"),
        ("bench", "-p", 4, "-n", 2, "-r", 1, "--profile", "-t", 1),
        ("perplexity", "-f", tmp_path / "text", "--against", tiny, "--devices", "reference"),
    ):
        paths = key_paths(json.loads(printed(command, tiny, "--json", *flags)))
        yield from (f"{command} {re.sub(r'phases.(prefill|decode)[.]', 'phases.*.', path)}" for path in paths)
    with seamline.load(tiny, devices="reference") as llm:
        yield from (f"LLM.memory {path}" for path in key_paths(llm.memory()["reference"]))


def http_lines(server, **_):
    refusal = server.http.get("/absent").json()
    yield from re.findall(r"(?:GET|POST) /[^\s,.]*", refusal["error"]["message"].partition("There are:")[2])
    yield from (f"an error gives {path}" for path in key_paths(refusal))
    yield from (f"/v1/models gives {path}" for path in key_paths(server.http.get("/v1/models").json()))
    served = {path: route for path, route in ROUTES.items() if f"/v1{path}" not in ROUTES}
    yield from (f"{path} takes {field}" for path, route in served.items() for field in route.schema.model_fields)
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}
    chat = {"messages": [{"role": "user", "content": "a"}], "seed": 0}
    for route, request in (
        ("/v1/chat/completions", chat | {"max_tokens": 2, "logprobs": True, "top_logprobs": 1}),
        ("/v1/chat/completions", chat | {"tools": [tool], "tool_choice": "required"}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 2, "logprobs": 1, "seed": 0}),
    ):
        yield from (f"{route} gives {path}" for path in key_paths(server.ok(route, **request)))
        chunks = server.ok(route, **request, stream=True, stream_options={"include_usage": True})
        yield from (f"{route} streams {path}" for chunk in chunks for path in key_paths(chunk))
    yield from (f"/props gives {path}" for path in key_paths(server.http.get("/props").json()))
    for route, request in (
        ("/tokenize", {"content": "a", "with_pieces": True}),
        ("/detokenize", {"tokens": [1]}),
        ("/apply-template", chat),
        ("/completion", {"prompt": "a", "n_predict": 2, "n_probs": 1, "seed": 0}),
    ):
        yield from (f"{route} gives {path}" for path in key_paths(server.ok(route, **request)))
    names = [family.name for family in text_string_to_metric_families(server.http.get("/metrics").text)]
    yield from (f"metric {name}" for name in names if name.startswith("seamline_") and not name.endswith("_created"))


SECTIONS = {
    "Python": python_lines,
    "Keywords and variables": keyword_lines,
    "Commands and flags": flag_lines,
    "JSON": json_lines,
    "HTTP": http_lines,
}


def read_list():
    sections = [section.strip().splitlines() for section in LIST.read_text("utf-8").split("## ")[1:]]
    return {title: set(lines) for title, *lines in sections}


def write_list(sections):
    parts = ["\n".join([f"## {title}", *sorted(lines)]) for title, lines in sections.items()]
    heading = "Programs rely on each line here. Lines may be added; to change or remove one breaks them."
    LIST.write_text("\n\n".join([heading, *parts]) + "\n", "utf-8")


@pytest.mark.parametrize("section", SECTIONS)
def test_nothing_public_is_lost_and_what_is_new_is_listed(section, tiny, server, tmp_path):
    actual, listed = set(SECTIONS[section](tiny=tiny, server=server, tmp_path=tmp_path)), read_list()
    if os.environ.get("UPDATE_INTERFACE"):
        listed[section] = listed.get(section, set()) | actual
        write_list(listed)
    assert sorted(listed[section] - actual) == [], "These are gone or changed, which breaks users' programs."
    assert sorted(actual - listed[section]) == [], "These are new. To keep them for good, run with UPDATE_INTERFACE=1."
