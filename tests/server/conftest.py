import pytest
from protocol_support import SCRIPTS
from scripted_model import TEMPLATE as SCRIPTED_TEMPLATE
from scripted_model import write_scripted
from server_support import LONG_CONTEXT, started

import seamline

TEMPLATE = """\
{% for m in messages %}
{% if m.content == "refuse" %}{{ raise_exception("Roles must alternate") }}{% endif %}
<{{ m.role }}>{{ m.content }}
{% endfor %}
<assistant>{{ mood }}{{ reasoning_effort }}"""


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "chat.jinja"
    path.write_text(TEMPLATE)
    return path


@pytest.fixture(scope="session")
def llm(tiny, template):
    """What the server's replies are compared with."""
    with seamline.load(tiny, chat_template_file=template, threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def server(tiny, template):
    with started(tiny, "--chat-template-file", template, "-t", 1, "--max-body-mib", 1) as running:
        yield running


@pytest.fixture(scope="session")
def agent_server(tmp_path_factory):
    """The scripted model, behind the key `key`."""
    folder = tmp_path_factory.mktemp("agent")
    model, tokenizer = write_scripted(folder, SCRIPTS, SCRIPTED_TEMPLATE + "{{ cue }}")
    flags = ("--tokenizer", tokenizer, "-t", 1, *LONG_CONTEXT, "--temp", 0, "--api-key", "key")
    with started(model, *flags) as running:
        running.http.headers["x-api-key"] = "key"
        yield running
