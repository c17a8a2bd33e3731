from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seamline.server.page import markdown
from seamline.server.page.markdown import LONGEST, to_html
from seamline.server.refusals import ApiError

TAGS = "p br hr em strong s a code pre blockquote ul ol li h1 h2 h3 h4 h5 h6 table thead tbody tr th td"
PIECES = [
    *("<script>", "<img src=x onerror=a>", "<!--", "![a](https://a.example/b)", "[a](", "[a]: ", "[a]", ")", "<", ">"),
    *("javascript:a", "JaVa&#x53;cript:a", "data:text/html,a", "//a.example", "/plan", "https://a.example", ' "t"'),
    *('" onclick="a', "```", "`", "\n", "\n\n", "|a|\n|-:|\n", "*", "~~", "# ", "- ", "3. ", "\\", "\0", "\t", " "),
]


class Checker(HTMLParser):
    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        assert tag in TAGS.split() and attributes.keys() <= {"href", "title", "target", "rel", "class", "start"}
        if attributes.get("href"):
            assert attributes["href"].startswith(("https://", "http://", "mailto:"))
            assert attributes["rel"] == "noopener noreferrer"


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_nothing_runs_or_loads(text):
    Checker().feed(to_html(text))


@pytest.mark.parametrize("address", ["javascript:a", "&#106;avascript:a", "data:image/png;base64,a", "/plan", "file:a"])
def test_a_link_of_another_scheme_stays_text(address):
    assert "<a" not in to_html(f"[a]({address}) <{address}>")


def test_code_is_escaped_and_alignment_needs_no_inline_style():
    assert to_html("```c\na<b\n```") == '<pre><code class="language-c">a&lt;b\n</code></pre>\n'
    assert '<td class="right">1</td>' in to_html("|a|\n|-:|\n|1|")


def test_references_cannot_multiply_a_text():
    text = f"[a]: https://a.example/{'b' * 2000}\n\n{'[a] ' * 500}"
    assert len(to_html(text)) < 2 * len(text)


@pytest.mark.parametrize(
    ("text", "cause"), [("a" * (LONGEST + 1), "characters"), ("> " * 200 + "a", "nested")], ids=len
)
def test_what_is_beyond_a_limit_is_refused_and_not_cut(text, cause):
    with pytest.raises(ApiError, match=cause):
        to_html(text)


@pytest.mark.parametrize("text", ["- a\n" * 100, "*a* " * 100], ids=["blocks", "one line"])
def test_the_time_is_checked_all_along(text, monkeypatch):
    ticks = iter(range(1000))
    monkeypatch.setattr(markdown, "thread_time", lambda: next(ticks) * markdown.MOST_SECONDS / 50)
    with pytest.raises(ApiError, match="takes more than"):
        to_html(text)
