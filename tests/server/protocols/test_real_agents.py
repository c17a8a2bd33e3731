"""Claude Code and Codex, unchanged, read a file through a tool. A scripted model's template is the judge."""

import json
import re
import secrets
from contextlib import contextmanager

import pytest
from agent_programs import claude_code, codex
from scripted_model import TEMPLATE, write_scripted
from server_support import LONG_CONTEXT, started

pytestmark = [pytest.mark.slow, pytest.mark.programs]

KEY = "dummy"
THOUGHT, FOUND, LOST = "A tool can read it.", "The note reached me.", "The note is lost."
CUES = """\
{%- set results = messages | selectattr("role", "eq", "tool") | join(attribute="content") %}
{%- set thoughts = messages | map(attribute="reasoning_content") | list %}
{%- if "MARK" in results and "THOUGHT" in thoughts %}+{% elif results %}-{% else %}={% endif %}"""
"""The model finds the note only if a result holds what is in the file, and its own thinking has come back."""
AGENTS = {
    "claude-code": (claude_code, (), "Bash", {"command": "cat note.txt"}),
    "codex": (codex, ("-m", "local"), "exec_command", {"cmd": "cat note.txt"}),
    # For OpenAI's own models it sends tools among the items, in namespaces, and one of them takes free text.
    "codex-default-model": (codex, (), "exec", {"input": 'text(await tools.exec_command({cmd: "cat note.txt"}))'}),
}


@contextmanager
def serving(folder, tool, arguments, *flags):
    mark = secrets.token_hex(8)
    (folder / "work").mkdir()
    (folder / "work/note.txt").write_text(mark)
    call = json.dumps({"name": tool, "arguments": arguments})
    script = [f"<think>{THOUGHT}", "\n</think>\n", f"<tool_call>\n{call[:-9]}", f"{call[-9:]}\n</tool_call>"]
    template = TEMPLATE + CUES.replace("MARK", mark).replace("THOUGHT", THOUGHT)
    model, tokenizer = write_scripted(folder, {"=": script, "+": [FOUND], "-": [LOST]}, template)
    with started(model, "--tokenizer", tokenizer, "--temp", 0, "--api-key", KEY, *flags) as server:
        yield server


@pytest.mark.parametrize("agent", AGENTS)
def test_a_tool_loop_and_then_a_second_session(agent, tmp_path):
    run, flags, tool, arguments = AGENTS[agent]
    with serving(tmp_path, tool, arguments, *LONG_CONTEXT) as server:
        for prompt in ("What does the note say?", "Now read me that little file."):
            done = run(server.url, KEY, tmp_path, prompt, *flags)
            assert (done.returncode, done.stdout.strip()) == (0, FOUND), done.stderr + server.log
        lines = re.findall(r"POST \S+ (\d+)(?: \| prompt (\d+) tokens, (\d+) cached)?", server.log)
    assert [status for status, _, _ in lines] == ["200"] * 4
    prompts, cached = ([int(line[column]) for line in lines] for column in (1, 2))
    assert cached[0] == 0
    assert cached[1] > prompts[0] - 64 and cached[3] > prompts[2] - 64  # all but the last page or two
    assert cached[2] > 0.7 * prompts[2]  # the tools and the system prompt


@pytest.mark.parametrize(("agent", "words"), [("claude-code", "Prompt is too long"), ("codex", "ran out of room")])
def test_an_overflow_is_recognised(agent, words, tmp_path):
    """The words are the agent's own."""
    run, flags, tool, arguments = AGENTS[agent]
    with serving(tmp_path, tool, arguments, "-c", 1024) as server:
        done = run(server.url, KEY, tmp_path, "What does the note say?", *flags)
    assert done.returncode and words in done.stdout + done.stderr
