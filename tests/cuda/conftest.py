import interpreter_tiles
import pretend_cuda
import pytest
from guarded_interpreter import guard


@pytest.fixture
def interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    guard(monkeypatch)
    interpreter_tiles.use(monkeypatch, interpreter_tiles.large_tiles)


@pytest.fixture(
    params=[pytest.param("interpreted", marks=pytest.mark.interpreter), pytest.param("real", marks=pytest.mark.gpu)]
)
def card(request):
    """The device string of a card that runs."""
    if request.param == "interpreted":
        request.getfixturevalue("interpreter")
    return "cuda:0"


@pytest.fixture
def cuda(interpreter, monkeypatch):
    return pretend_cuda.install(monkeypatch)


@pytest.fixture(
    params=[pytest.param("double", marks=pytest.mark.interpreter), pytest.param("real", marks=pytest.mark.gpu)]
)
def any_cuda(request):
    return request.getfixturevalue("cuda") if request.param == "double" else None
