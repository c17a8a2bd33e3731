import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings
from tiny_gguf import write_tiny

from seamline.backends.cuda.discovery import driver_is_loaded
from seamline.engine.speculative.odds import StepCosts

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.register_profile("long", settings.get_profile("seeded"), derandomize=False, max_examples=2000)
settings.load_profile("seeded")

# Every load goes through the passes and the verifier, and sees what its test has patched.
os.environ["SEAMLINE_PLAN_CACHE"] = "off"

# A shell's background job ignores Ctrl-C, and so would every process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Triton either compiles or interprets in one process, and decides when it is first imported, perhaps by torch.
ON_A_CARD = driver_is_loaded() and not os.environ.get("TRITON_INTERPRET")
collect_ignore = [] if sys.platform == "linux" else ["cuda"]
if sys.platform == "linux" and not ON_A_CARD:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        import triton.language  # noqa: F401

        for module in ("attention", "candidates", "matmul", "matvec", "repack", "rowwise", "value_product", "within"):
            __import__(f"seamline.backends.cuda.kernels.{module}")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Its tokens are bytes, but for `th`. It has three layers, a context of 512, and no chat template."""
    return write_tiny(tmp_path_factory.mktemp("model") / "tiny.gguf")


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "chat.jinja"
    path.write_text("{% for m in messages %}\n<{{ m.role[0] }}>{{ m.content }}\n{% endfor %}\n<a>")
    return path


@pytest.fixture(autouse=True)
def untimed_drafts(request, monkeypatch):
    """How many tokens are guessed would depend on this machine's load."""
    if "timed_drafts" not in request.fixturenames:
        monkeypatch.setattr(StepCosts, "record", lambda *_: None)


@pytest.fixture
def timed_drafts():
    return


def pytest_collection_modifyitems(config, items):
    unable = [item for item in items if item.get_closest_marker("interpreter" if ON_A_CARD else "gpu")]
    config.hook.pytest_deselected(items=unable)
    items[:] = [item for item in items if item not in unable]
