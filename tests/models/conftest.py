import pytest
from model_edits import edited_checkpoint
from tiny_models import checkpoint


@pytest.fixture
def plugin(tmp_path):
    def write(code, old="", new="", name="myarch.py"):
        assert old in code
        (tmp_path / name).write_text(code.replace(old, new), "utf-8")
        return tmp_path / name

    return write


@pytest.fixture
def myarch(tmp_path):
    """A checkpoint with Mistral's mathematics."""
    return edited_checkpoint(checkpoint("mistral"), tmp_path / "model", config=lambda c: c.update(model_type="myarch"))
