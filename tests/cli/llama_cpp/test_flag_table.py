"""The table, against llama.cpp's source and against our own commands."""

import re
from contextlib import suppress
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seamline.benchmarks import llama_cpp
from seamline.cli import dispatch
from seamline.cli.llama_cpp.command_line import translate
from seamline.cli.llama_cpp.rows import Refused
from seamline.cli.llama_cpp.table import ROWS
from seamline.errors import OptionError
from seamline.server.settings import LLAMA_KEY_VARIABLES

COMMANDS = {"CLI": "run", "COMPLETION": "run", "SERVER": "serve", "PERPLEXITY": "perplexity"}


class Declared(NamedTuple):
    spellings: list[str]
    takes_value: bool
    variables: set[str]
    commands: set[str]


def declarations():
    source = (llama_cpp.source() / "common" / "arg.cpp").read_text("utf-8")
    for block in re.sub(r"(?m)^\s*//.*", "", source).split("add_opt(common_arg(")[1:]:
        lists, after = re.match(r"\s*((?:\{[^}]*\},\s*)+)(.*)", block, re.DOTALL).groups()
        arguments = re.search(r"\[\w*\]\(common_params &([^)]*)\)", after)[1]
        only, never = (re.search(rf"set_{kind}\(\{{(.*?)\}}", after, re.DOTALL) for kind in ("examples", "excludes"))
        programs = set(re.findall(r"EXAMPLE_(\w+)", only[1]) if only else ["COMMON"])
        programs = set(COMMANDS) if "COMMON" in programs else programs & set(COMMANDS)
        variables = set(re.findall(r'set_env\("(LLAMA_\w+)"', after))
        if lists.count("{") == 2:
            variables |= {name.replace("LLAMA_ARG_", "LLAMA_ARG_NO_") for name in variables}
        commands = {COMMANDS[each] for each in programs if not never or each not in never[1]}
        yield Declared(re.findall(r'"(-[^"]+)"', lists), bool(re.search("string|int ", arguments)), variables, commands)


@pytest.fixture(scope="module")
def parameters():
    """Of each command, as it hands them to the table."""
    found = {}

    def record(_, of_command, command):
        found[command] = of_command
        raise OptionError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "translate", record)
        for command in {command for row in ROWS for command in row.commands}:
            dispatch.dispatch([command])
    return found


def verdict(parameters, command, *words):
    """What is left of the words once the flags are read, or the refusal."""
    try:
        translated = translate(words, parameters[command], command)
    except OptionError as error:
        return str(error)
    return translated[translated.index("--") + 1 :] if "--" in translated else ["last"]


@pytest.mark.programs
def test_every_flag_and_variable_of_llama_cpp_is_in_the_table():
    declared = list(declarations())
    assert len(declared) > 300
    assert {flag for each in declared for flag in each.spellings} <= {flag for row in ROWS for flag in row.spellings}
    for each in declared:
        known = {name for row in ROWS if set(row.spellings) & set(each.spellings) for name in row.variables}
        assert each.variables - set(LLAMA_KEY_VARIABLES) <= known


@pytest.mark.programs
def test_every_flag_takes_as_many_words_as_in_llama_cpp_or_is_refused_by_name(parameters):
    wrong = []
    for each in declarations():
        for command, flag in ((command, flag) for command in each.commands for flag in each.spellings):
            left = verdict(parameters, command, flag, *["1"] * each.takes_value, "last")
            named = isinstance(left, str) and re.match(rf"{flag} (1 )?is not supported: |.* {flag}\. It is for", left)
            if not named and left != ["last"] and not {"-m", "-hf", "-hff"} & set(each.spellings):
                wrong.append((command, flag, left))
    assert wrong == []


@pytest.mark.programs
def test_every_flag_of_llama_bench_is_in_the_table():
    source = (llama_cpp.source() / "tools" / "llama-bench" / "llama-bench.cpp").read_text("utf-8")
    flags = set(re.findall(r'arg == "(-[^"]+)"', source))
    assert len(flags) > 50
    assert flags <= {flag for row in ROWS if "bench" in row.commands for flag in row.spellings}


def test_what_works_leads_to_a_flag_of_each_command(parameters):
    everywhere = {"--help", "--model", "--hf-repo", "--hf-file", None}
    targets = {(command, row.target) for row in ROWS for command in row.commands if row.target not in everywhere}
    assert [(command, flag) for command, flag in targets if flag not in parameters[command]] == []


def test_advice_names_only_flags_that_exist(parameters):
    ours = {"-m", "-hf", "-md", "--help", "--version", *(flag for flags in parameters.values() for flag in flags)}
    outcomes = [outcome for row in ROWS for outcome in (row.outcome, *row.rules.values())]
    advice = " ".join(outcome.advice for outcome in outcomes if isinstance(outcome, Refused))
    assert set(re.findall(r"(?<= )--?[a-z][a-z-]*", advice)) <= ours


ACCEPTED = sorted({flag for row in ROWS if not isinstance(row.outcome, Refused) for flag in row.spellings})
WORDS = st.lists(st.sampled_from(ACCEPTED) | st.sampled_from(["1", "-1", "on", "a,b"]) | st.text("-=a_ \n"), max_size=4)


@given(before=WORDS, after=WORDS)
def test_no_other_word_swallows_a_key(parameters, before, after):
    with suppress(OptionError):
        words = translate([*before, "--api-key", "secret", *after], parameters["serve"], "serve")
        assert words == ["--help"] or words[words.index("--api-key") + 1] == "secret"
