"""A card whose kernels are wrong gets plainer ones, or is refused."""

from functools import partial

import pytest
from tiny_models import quick_for

from seamline import DeviceError
from seamline.backends.cuda import self_test
from seamline.backends.cuda.backend import CudaBackend
from seamline.backends.cuda.hardware import Interpreter
from seamline.backends.cuda.samples import SAMPLES
from seamline.backends.devices import open_devices
from seamline.backends.interface import DeviceSettings

slow = pytest.mark.slow


class Faulty(Interpreter):
    """It does not run the launches that `is_wrong` picks."""

    def __init__(self, is_wrong):
        super().__init__()
        self.is_wrong, self.launches = is_wrong, 0

    def launch(self, kernel, grid, arguments):
        self.launches += 1
        if not self.is_wrong(kernel.fn.__name__, arguments):
            super().launch(kernel, grid, arguments)


@pytest.fixture
def verdict(interpreter, tmp_path, monkeypatch):
    monkeypatch.setattr(self_test, "cache_root", lambda: tmp_path)

    def verdict(hardware, family, product="Card"):
        monkeypatch.setattr(self_test, "SAMPLES", {family: SAMPLES[family]})
        return set(
            self_test.plain_families(partial(CudaBackend, DeviceSettings("cuda:0"), 90, hardware, False), product)
        )

    return verdict


@pytest.mark.parametrize("plain", [False, True], ids=["usual", "plain"])
@pytest.mark.parametrize("family", quick_for(SAMPLES, "rows", "attention", "recurrence"))
def test_each_family_passes(family, plain, card):
    opened = open_devices(card)[0]
    families = frozenset([family] * plain)
    assert (
        self_test.fault_of(family, CudaBackend(opened.settings, opened.capability, opened.hardware, False, families))
        is None
    )


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("family", "is_wrong"),
    [
        pytest.param(
            "matmul",
            lambda name, given: name == "matmul" and (given["T"].rows, given["T"].depth) == (128, 64),
            marks=slow,
        ),
        pytest.param(
            "matmul", lambda name, given: name == "matvec" and given["T"].int8 and given["T"].rows == 16, marks=slow
        ),
        ("attention", lambda name, given: name == "attention" and given["A"].parts > 1),
        ("recurrence", lambda name, given: name == "prepare_chunks"),
        ("rows", lambda name, given: given.get("followers")),
        ("rows", lambda name, given: name == "select"),
    ],
    ids=["tensor cores", "dp4a", "parts", "chunks", "followers", "candidates"],
)
def test_a_wrong_kernel_gives_way_to_a_plain_one_and_is_remembered(verdict, family, is_wrong):
    assert verdict(Faulty(is_wrong), family) == {family}
    assert verdict(later := Faulty(is_wrong), family) == {family} and not later.launches


@pytest.mark.interpreter
def test_a_card_that_is_wrong_either_way_is_refused_each_time(verdict):
    for _ in range(2):
        with pytest.raises(DeviceError, match=r"Card fails Seamline's test of its rows kernels: rope of .* is off by"):
            verdict(Faulty(lambda name, _: name == "rotate_and_write"), "rows")


@pytest.mark.interpreter
@pytest.mark.parametrize("content", ["", "{}"])
def test_a_verdict_is_for_one_product_and_a_damaged_one_is_none(verdict, tmp_path, content):
    assert verdict(Faulty(lambda name, _: name == "select"), "rows", "Other") == {"rows"}
    assert verdict(Faulty(lambda *_: False), "rows") == set()
    for path in tmp_path.glob("cards/*"):
        path.write_text(content)
    assert verdict(Faulty(lambda *_: False), "rows", "Other") == set()


@pytest.mark.interpreter
def test_an_error_of_the_driver_is_not_remembered(verdict):
    def fails(name, _):
        if name == "select":
            raise RuntimeError("CUDA: out of memory")

    assert verdict(Faulty(fails), "rows") == {"rows"}
    assert verdict(Faulty(lambda *_: False), "rows") == set()
