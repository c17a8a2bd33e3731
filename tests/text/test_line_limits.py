from hypothesis import given
from hypothesis import strategies as st

from seamline.text.line_limits import LineLimits, LineWatch


@given(st.lists(st.text("a \t\n", max_size=4), max_size=12), st.integers(1, 3))
def test_a_reply_ends_at_its_first_line_with_too_little_indent_wherever_tokens_are_cut(pieces, indent):
    first, *later = "".join(pieces).split("\n")
    wanted = first
    for number, line in enumerate(later, 1):
        text = line.lstrip(" \t")
        if len(line) - len(text) < indent and (text or number < len(later)):
            wanted += "\n" + line.removesuffix(text)
            break
        wanted += "\n" + line
    watch, kept = LineWatch(LineLimits(indent)), ""
    for piece in pieces:
        kept += piece[: (length := watch.cut(piece, 1.0))]
        if length is not None:
            break
    assert kept == wanted
