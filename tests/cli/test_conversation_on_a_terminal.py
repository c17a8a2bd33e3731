import os
import shlex

import pexpect
import pytest

TIMINGS = rb"\[prompt: (\d+) tokens(?: \((\d+) cached\))? in .*?; reply: (\d+) token.*?\]"


class Terminal:
    def __init__(self, command):
        strict_input = {**os.environ, "TERM": "dumb", "PYTHONIOENCODING": "utf-8:strict"}
        self.child = pexpect.spawn(command[0], [str(word) for word in command[1:]], env=strict_input, timeout=60)
        self.child.delaybeforesend = None

    def type(self, line):
        self.child.expect_exact("> ")
        self.child.sendline(line)

    def reply(self):
        """The tokens of the prompt, of those the cached, and the reply's; and all that came before those figures."""
        self.child.expect(TIMINGS)
        return *(int(count or 0) for count in self.child.match.groups()), self.child.before.decode(errors="replace")

    def end(self):
        self.child.expect_exact("> ")
        self.child.sendeof()
        self.child.expect(pexpect.EOF)
        self.child.close()
        return self.child.exitstatus


@pytest.fixture
def converse(program, tiny, template):
    """The model says nothing but `a`."""
    opened = []

    def start(*flags):
        opened.append(Terminal([*program, "run", tiny, "--chat-template-file", template, "-l", "64+100", *flags]))
        return opened[-1]

    yield start
    for terminal in opened:
        terminal.child.close(force=True)


def test_turns_reuse_the_cache_until_the_oldest_are_dropped(converse):
    terminal = converse("-c", 64, "-n", 5, "-sys", "S")
    system, turn = len("<s>S\n"), len("<u>one\n<a>aaaaa\n")
    first = system + len("<u>one\n<a>")
    terminal.type("one")
    assert terminal.reply()[:3] == (first, 0, 5)
    terminal.type("  ")
    for earlier, text in enumerate(["two", "six"], 1):
        terminal.type(text)
        prompt, cached, _, shown = terminal.reply()
        # A reply's last token is never fed back.
        assert (prompt, cached) == (first + earlier * turn, first + (earlier - 1) * turn + 4)
        assert "aaaaa" in shown and "dropped" not in shown

    terminal.type("ten")
    prompt, cached, _, shown = terminal.reply()
    assert "the context is full, so the oldest turn was dropped" in shown
    assert (prompt, cached) == (first + 2 * turn, system + len("<u>"))

    terminal.type("x" * 70)
    terminal.child.expect_exact("but the context holds 64")
    terminal.type("end")
    assert terminal.reply()[0] == first + 2 * turn
    assert terminal.end() == 0


def test_a_prompt_opens_a_conversation_when_one_is_asked_for(converse):
    terminal = converse("-cnv", "-e", "-n", 2, "--devices", "reference", "one")
    assert terminal.reply()[0] == len("<u>one\n<a>")
    terminal.type(r"t\two")
    assert terminal.reply()[0] == len("<u>one\n<a>aa\n<u>t\two\n<a>")
    assert terminal.end() == 0


def test_ctrl_c_stops_only_the_reply(converse):
    terminal = converse("-c", 200_000)
    terminal.type("one")
    terminal.child.expect_exact("aaa")
    terminal.child.sendintr()
    prompt, _, said, _ = terminal.reply()
    assert 3 <= said < 100_000

    terminal.type("two")
    terminal.child.expect_exact("aaa")
    terminal.child.sendintr()
    later, cached, _, _ = terminal.reply()
    # Ctrl-C may fall between choosing a token and showing it.
    assert prompt + said - 1 <= later - len("\n<u>two\n<a>") <= prompt + said
    assert cached >= prompt + said - 2
    assert terminal.end() == 0


def test_replies_can_be_sent_to_a_file_and_a_garbled_line_is_refused(program, tiny, template, tmp_path):
    flags = ["--devices", "reference", "--chat-template-file", template, "-l", "64+100", "-n", 3]
    command = shlex.join(map(str, [*program, "run", tiny, *flags]))
    terminal = Terminal(["sh", "-c", f"{command} > {shlex.quote(str(tmp_path / 'replies'))}"])
    terminal.child.expect_exact("Ctrl-D ends")
    terminal.child.send(b"caf\xe9 noir\none\n\x04")
    assert "the right encoding" in terminal.reply()[3]
    terminal.child.expect(pexpect.EOF)
    assert (terminal.child.wait(), (tmp_path / "replies").read_text()) == (0, "aaa\n")
