"""Whatever a template asks for, it is stopped before the time or the memory is spent."""

import tracemalloc
from itertools import count
from types import SimpleNamespace

import pytest
from text_support import byte_tokenizer, user

from seamline import SeamlineError
from seamline.text.chat import sandbox, template_budget

LIMIT = 1 << 16
MANY = 10**8
"""Enough to be seen if it were allocated, and too little to harm the machine."""
TEXT = "{% set s = 'a' * 30000 %}{% set r = range(3000) | list %}{% set ns = namespace(s=s, x=1) %}"
DOUBLING = "{% for _ in range(24) %}{% set ns.x = STEP %}{% endfor %}{{ ns.x }}"


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(template_budget, "MAX_CHARACTERS", LIMIT)
    monkeypatch.setattr(template_budget, "MAX_TOTAL_CHARACTERS", 16 * LIMIT)


def render(template, messages=None):
    return byte_tokenizer().render_chat(messages or user(""), template=template)


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize(
    "template",
    [
        *(f"{{{{ 'a'.{method}({MANY}) }}}}" for method in ("center", "ljust", "rjust", "zfill")),
        *(f"{{{{ 'a\\n\\tb' | {call} }}}}" for call in (f"center({MANY})", f"indent(width={MANY})")),
        f"{{{{ '\\t'.expandtabs({MANY}) }}}}",
        f"{{{{ ['a'] | map('center', {MANY}) | first }}}}",
        f"{{{{ [1] | batch({MANY // 8}, 0) | first }}}}",
        f"{{{{ [1] | slice({MANY // 100}) | list }}}}",
        f"{{{{ [[1]] | tojson(indent={MANY}) }}}}",
        f"{{{{ '%{MANY}s' % 'a' }}}}",
        f"{{{{ '%((a)).{MANY}f' % {{'(a)': 1.5}} }}}}",
        f"{{{{ '%*s' | format({MANY}, 'a') }}}}",
        f"{{{{ '{{:{MANY}}}'.format('a') }}}}",
        f"{{{{ '{{a:{{b}}}}'.format_map({{'a': 'a', 'b': '{MANY}'}}) }}}}",
        f"{{{{ (1).to_bytes({MANY}) }}}}",
        "{{ ('%(s)s' * 3000) % {'s': s} }}",
        "{{ ('{0}' * 3000).format(s) }}",
        "{{ ('{0.s}' * 3000).format(ns) }}",
        "{{ s.replace('a', s[:3000]) }}",
        "{{ s | replace(new=s[:3000], old='a') }}",
        "{{ s.translate({97: s[:3000]}) }}",
        "{{ ('\\n' * 3000) | indent(s, blank=true) }}",
        "{{ r | join(s) }}",
        "{{ s.join(r | map('string')) }}",
        "{{ r | tojson(separators=(s, '')) }}",
        "{{ ([ns] * 3000) | join(attribute='s') }}",
        "{{ r | map('center', 1000) | map('replace', ' ', 'a' * 30) | list }}",
        "{{ [s] * 3000 }}",
        "{{ s | wordwrap(10, wrapstring=s) }}",
        "{{ (s" + " ~ s" * 3000 + ") | length }}",
        "{% set kept %}{% for _ in r %}{{ s }}{% endfor %}{% endset %}",
        "{% set kept %}{% for _ in r %}" + "a" * 30000 + "{% endfor %}{% endset %}",
        "".join(f"{{% set v{number} = s[1:] %}}" for number in range(1000)),
        *(DOUBLING.replace("STEP", step) for step in ("[ns.x, ns.x]", "(ns.x, ns.x)", "{1: ns.x, 2: ns.x}")),
        DOUBLING.replace("STEP", "dict(a=ns.x, b=ns.x)"),
        "{% macro f(n) %}{{ f(n - 1, varargs, varargs) if n else varargs | string }}{% endmacro %}{{ f(24) }}",
    ],
    ids=lambda template: template[:50],
)
def test_nothing_large_is_built(template):
    sandbox.compile_template(TEXT + template)
    tracemalloc.start()
    try:
        with pytest.raises(SeamlineError, match="was stopped"):
            render(TEXT + template)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ 5 | round(-(10 ** 9)) }}", "characters"),
        ("{{ ('a' * 10 ** 7).strip('b' * 10 ** 6 ~ 'a') }}", "characters"),
        ("{{ ([[1]] * 10 ** 5) | sum(start=[]) }}", "characters"),
        ("{{ ('f' * 10 ** 6) | int(base=16) }}", "bits"),
        ("{{ 'a'.encode('punycode') }}", "unsafe"),
        ("{{ lipsum(10 ** 9) }}", "undefined"),
        ("{% set n = namespace(t=1) %}{% for _ in range(99999) %}{% set n.t = (n.t,) %}{% endfor %}", "nested"),
        ("a" * (sandbox.MAX_SOURCE_CHARACTERS + 1), "1,048,577 characters, and the limit is 1,048,576"),
    ],
    ids=lambda text: text[:40],
)
def test_work_that_could_not_be_interrupted_is_not_begun(template, reason):
    with pytest.raises(SeamlineError, match=reason):
        render(template)


def test_the_clock_is_read_inside_a_filter(monkeypatch):
    monkeypatch.setattr(
        template_budget, "time", SimpleNamespace(thread_time=count().__next__, monotonic=count().__next__)
    )
    monkeypatch.setattr(template_budget, "MAX_SECONDS", 100)
    with pytest.raises(SeamlineError, match="seconds"):
        render("{{ range(1000) | select('in', [-1]) | first }}")


def test_compiling_runs_no_filter_even_after_a_rendering():
    assert render("{{ 'a' | center(3) }}") == " a "
    tracemalloc.start()
    try:
        sandbox.compile_template("{{ 'a' | center(200000) | replace(' ', 'b' * 80) | length }}")
        assert tracemalloc.get_traced_memory()[1] < 200_000
    finally:
        tracemalloc.stop()


def test_modest_uses_are_untouched():
    template = (
        "{{ '%-3s|%.1f' % ('a', 2) }} {{ '{:>3}|{k}'.format(1, k=2) }} {{ '-'.join('abc') }} {{ 'x'.zfill(2) }} "
        "{% for a, b in [(1, 2), (3, 4)] | reverse %}{{ a * b }}{{ loop.index }}{% endfor %} {{ 2.55 | round(1) }}"
    )
    assert render(template) == "a  |2.0   1|2 a-b-c 0x 12122 2.5"


@pytest.mark.usefixtures("small_limits")
def test_a_long_conversation_may_be_copied_for_each_message():
    template = (
        "{% set n = namespace(s='') %}{% for m in messages %}{% set n.s = n.s + m.content %}{% endfor %}{{ n.s }}"
    )
    assert render(template, user("ab" * 30) * 500) == "ab" * 15000


@pytest.mark.parametrize("stage", ["compile_template", "_concatenate"])
@pytest.mark.parametrize("kind", [TimeoutError, RuntimeError, Exception])
def test_the_exception_of_a_signal_handler_is_not_blamed_on_the_template(monkeypatch, stage, kind):
    def interrupted(_):
        raise kind("the caller's")

    sandbox.compile_template("a")  # so that no cached template keeps the patch
    monkeypatch.setattr(sandbox, stage, interrupted)
    with pytest.raises(kind, match=r"^the caller's$"):
        render("a")


@pytest.mark.parametrize("fault", ["cycler()", "1 // 0", "x.y", "'a' + 1", "'{a}'.format()", "'abc' | truncate(0)"])
def test_a_templates_own_fault_is_the_callers_error(fault):
    with pytest.raises(SeamlineError, match="fails on these messages"):
        render(f"{{{{ {fault} }}}}")
