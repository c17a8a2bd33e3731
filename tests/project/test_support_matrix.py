import re

import pytest
from support_matrix import PAGE, page

from seamline import OptionError
from seamline.backends.devices import parse_devices
from seamline.graph import DTYPES
from seamline.graph.expressions import CONCAT, FUNCTIONS, REDUCTIONS, TAKE
from seamline.graph.op_names import COMPOSITES


def test_the_page_is_what_the_back_ends_answer():
    assert PAGE.read_text("utf-8") == page(), "Run `python tests/support_matrix.py`."


def test_every_op_and_type_has_a_row():
    with pytest.raises(OptionError) as refusal:
        parse_devices("sim/no-such")
    ops = re.findall(r"\w+", str(refusal.value).partition("The ops are:")[2])
    rows = set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|(.*?)\|", PAGE.read_text("utf-8"), re.MULTILINE))))
    assert "|an expression|" in PAGE.read_text("utf-8")
    rows |= {*FUNCTIONS, *REDUCTIONS, *COMPOSITES, CONCAT, TAKE}
    assert ops and {*ops, *DTYPES} - rows == {"i32"}, "Give each op a case in tests/op_cases.py."
