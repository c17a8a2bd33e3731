import socket
import sys

import pytest
from server_support import started

from seamline import OptionError, SeamlineWarning
from seamline.benchmarks.shapes import write_shape
from seamline.engine.chat_turn import SAMPLING_KEYWORDS
from seamline.server.settings import api_keys


def test_a_port_in_use_is_refused_before_the_model_is_opened(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, error = cli("serve", "./absent.gguf", "--port", taken.getsockname()[1])
    assert status == 1 and "in use" in error and "--port" in error and "absent" not in error


def test_a_model_that_fails_to_load_ends_the_server_with_one_message(cli):
    status, _, error = cli("serve", "./absent.gguf", "--port", 0)
    assert status == 1 and error.count("\n") == 1 and "absent.gguf" in error


def test_a_missing_extra_is_named_with_its_install_command(cli, tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    status, _, error = cli("serve", tiny, "--port", 0)
    assert status == 1 and "needs uvicorn" in error and "server extra" in error and "-m pip install" in error
    assert cli("plan", tiny, "--serve").status == 0


@pytest.mark.parametrize(
    ("flag", "value", "words"),
    [
        ("--api-key", "", "no usable key"),
        ("--api-key", "a,", "no usable key"),
        ("--api-key-file", "./absent", "Cannot read"),
        ("--cors-origins", "localhost:3000", "like http://localhost:3000"),
        ("--host", "", "--host is empty"),
        ("--host", "127.0.0.1,::1", "one TCP address"),
        ("--ssl-key-file", "key.pem", "reverse proxy with TLS"),
        ("--alias", "--api-key-file=keys", "--alias needs a value"),
        ("--max-queue", -1, "--max-queue is -1"),
        ("-j", "schema.json", "is not JSON"),
        ("--temp", -1, "temperature is -1"),
    ],
)
def test_serve_and_its_plan_refuse_the_same_flags(cli, flag, value, words):
    for command in (["serve"], ["plan", "--serve"]):
        status, _, error = cli(*command, "./absent.gguf", "--port", 0, flag, value)
        assert status == 1 and words in error


def test_keys_come_from_flags_and_a_file_or_else_the_environment(tmp_path, monkeypatch):
    file = tmp_path / "keys"
    file.write_text("# the team\r\nb\r\n\r\n c \r\n", "utf-8-sig")
    assert api_keys([], None) == []
    monkeypatch.setenv("SEAMLINE_API_KEY", "e")
    assert api_keys([], None) == ["e"]
    assert api_keys(["a"], str(file)) == ["a", "b", "c"]
    file.write_text("# nobody yet\n")
    monkeypatch.setenv("SEAMLINE_API_KEY", "")
    for source in (str(file), None):
        with pytest.raises(OptionError, match="no usable key"):
            api_keys([], source)


@pytest.mark.parametrize("variable", ["LLAMA_API_KEY", "LLAMA_ARG_API_KEY", "LLAMA_ARG_API_KEY_FILE"])
def test_each_of_llama_cpps_variables_gives_keys_or_stops_the_server(cli, tmp_path, monkeypatch, variable):
    (file := tmp_path / "keys").write_text("a\r\nb,c\r\n", "utf-16")
    monkeypatch.setenv(variable, str(file) if variable.endswith("FILE") else 'a,"b,c"')
    assert api_keys([], None) == ["a", "b,c"]
    with pytest.warns(SeamlineWarning, match=f"{variable} are not accepted"):
        assert api_keys(["d"], None) == ["d"]
    for unusable in ("", " ", ",", '""', "clé"):
        monkeypatch.setenv(variable, unusable)
        status, _, error = cli("serve", "./absent.gguf", "--port", 0)
        assert status == 1 and variable in error and "absent" not in error


def test_a_server_that_is_set_up_by_llama_cpps_variables_is_closed(tiny):
    variables = {"LLAMA_ARG_MODEL": str(tiny), "LLAMA_ARG_ALIAS": "small", "LLAMA_API_KEY": "secret"}
    with started("--devices", "reference", environment=variables) as server:
        assert server.http.get("/v1/models").status_code == 401
        assert [model.id for model in server.openai("secret").models.list()] == ["small"]
        assert "secret" not in server.log


def test_every_sampling_keyword_has_a_flag(cli, tiny):
    listed = cli("serve", "--help").out
    assert [name for name in SAMPLING_KEYWORDS if f"--{name.replace('_', '-')}" not in listed] == []
    assert cli("run", tiny, "--raw", "-p", "a", "-j", '{"const": [7]}').json == [7]


def test_the_plan_of_a_llama_server_command_line(cli, tmp_path):
    write_shape("llama-3.1-8b", "Q8_0", model := tmp_path / "model.gguf")
    typed = ["-m", model, "--n_gpu_layers", -1, "-cb", "-np", 4, "--host", "0.0.0.0", "--port", 8000, "--metrics"]
    planned = cli("plan", "--serve", "--json", "--devices", "cuda@15GiB/sm75", *typed).json
    assert planned["devices"][0]["layers"] == 32 and planned["context"] >= 49152
    status, _, error = cli("plan", *typed)
    assert status == 1 and "--host changes no plan" in error
