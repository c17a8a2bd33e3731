"""A user's architecture: the ways in, what it gets for free, and its mistakes. The guide's code is what runs."""

import ast
import json
import os
import re
import runpy
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGUFReader
from guide import EXAMPLE, GUIDE, MYARCH, ROOT, RUNNING_MEAN, WITH_OWN_OP
from model_edits import exact_logits, logits_of
from tiny_gguf import LLAMA, write_tiny
from tiny_models import KL_LIMIT, TOKENS, checkpoint, expected_logits, gguf_of, worst_kl

import seamline
import seamline.graph
import seamline.models
from seamline.cli.main import execute
from seamline.models.common.registry import registered, withdraw

FEED_FORWARD = 'x = x + gated_feed_forward(g, block, g.rms_norm(x, block["ffn_norm"], p.norm_eps))'

pytestmark = pytest.mark.filterwarnings("error::seamline.SeamlineWarning", "ignore:.*declined plain_norm")


def olmo():
    return checkpoint("olmo2", model_type="olmo")


def assert_runs(myarch, **options):
    np.testing.assert_allclose(exact_logits(myarch, **options), expected_logits(checkpoint("mistral")), atol=1e-3)


def test_the_guide_lists_what_is_built_in():
    listed = re.findall(r"^\|`([\w-]+)`\|(.*?)\|", GUIDE.partition("## Rope")[0], re.MULTILINE)
    built_in = {}
    for each in (each for each in registered() if each.built_in):
        built_in.setdefault(each.name, set()).update(each.checkpoint.model_types)
    assert {name: set(re.findall(r"`([\w-]+)`", kinds)) for name, kinds in listed} == built_in


def test_plugin_files_hold_for_one_call(myarch, plugin):
    assert_runs(myarch, plugin=plugin(MYARCH))
    assert_runs(myarch, plugin=[str(EXAMPLE), plugin(MYARCH)])
    with pytest.raises(seamline.UnsupportedError, match="'myarch'"):
        seamline.plan(myarch)


def test_the_decorator_holds_for_the_process(myarch, plugin):
    try:
        runpy.run_path(str(plugin(MYARCH)), run_name="users_program")
        assert_runs(myarch)
    finally:
        withdraw("users_program")


def test_a_plugin_replaces_a_built_in_architecture_and_is_read_again_when_edited(plugin, tmp_path):
    path, tokens = write_tiny(tmp_path / "a.gguf", replace(LLAMA, architecture="qwen2")), [1, 2, 3]
    for factor in (2, 4):
        scaled = plugin(MYARCH.replace("myarch", "qwen2"), "return ", f"return {factor} * ")
        np.testing.assert_array_equal(logits_of(path, tokens, plugin=scaled), factor * logits_of(path, tokens))


def test_a_plugin_that_the_model_does_not_use_is_reported():
    (warning,) = seamline.plan(checkpoint("qwen2"), devices="cpu", plugin=EXAMPLE).warnings
    assert warning.startswith("plugin has no effect: it adds olmo2")


def test_entry_points_are_read_only_for_unknown_names(myarch, plugin, tmp_path):
    plugin(MYARCH, name="installed_arch.py")
    plugin("import absent_dependency", name="broken_arch.py")
    record = tmp_path / "installed_arch-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: installed-arch\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[seamline.architectures]\nbroken = broken_arch\nmine = installed_arch\n")
    program = """if True:
        import sys, seamline
        for model in sys.argv[1:]:
            try:
                print(seamline.plan(model, devices="cpu").architecture, "installed_arch" in sys.modules)
            except seamline.UnsupportedError as error:
                print(error)
        print({"torch", "transformers"} & set(sys.modules), callable(seamline.check_architecture))
        print({"torch", "transformers"} & set(sys.modules))
    """
    command = [sys.executable, "-c", program, checkpoint("qwen2"), myarch, olmo()]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, text=True)
    assert output.startswith("qwen2 False\nmyarch True\n")
    assert re.search(r"It knows: .*myarch.*\n.*plugin broken failed: .*absent_dependency.*\n.*broken_arch.py:1", output)
    assert output.endswith("set() True\nset()\n")


@pytest.mark.parametrize("devices", ["cpu", "reference", "sim"])
def test_the_example_matches_transformers(devices):
    folder = checkpoint("olmo2")
    assert worst_kl(expected_logits(folder), logits_of(folder, devices=devices, plugin=EXAMPLE)) < KL_LIMIT


def test_the_example_checks_itself(capsys):
    try:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    finally:
        withdraw("__main__")
    assert "It matches transformers" in capsys.readouterr().out


def test_a_plugin_gets_placement_and_fusion():
    folder = checkpoint("olmo2")
    with seamline.load(folder, devices="sim,sim", tensor_split=[1, 1], plugin=EXAMPLE, strict=True) as llm:
        assert worst_kl(expected_logits(folder), llm.logits(TOKENS)) < KL_LIMIT
        assert all(llm.memory()[card]["weights"] for card in ("sim:0", "sim:1"))
        nodes = llm.plan.phases["decode"].graph.nodes
    ops = Counter(node.op.name for node in nodes)
    gates = sum(
        {"ffn_gate", "ffn_up"} <= {x.name.split(".")[-2] for x in node.inputs if "." in x.name} and len(node.types) == 1
        for node in nodes
    )
    assert (ops["attention"], gates, ops["scores"]) == (2, 2, 0)


def test_a_plugin_gets_quantized_kernels():
    folder, options = checkpoint("olmo2"), {"devices": "cpu", "plugin": EXAMPLE, "strict": True}
    with seamline.load(folder, quantize="q8_0", **options) as llm:
        assert 0 < worst_kl(expected_logits(folder), llm.logits(TOKENS)) < 0.02
        assert llm.memory()["cpu"]["weights"] < seamline.plan(folder, **options).to_dict()["devices"][0]["weights"] / 3


def test_a_plugin_gets_the_commands(tmp_path, capsys):
    def output(command, model, *flags):
        assert execute([command, str(model), *map(str, flags), "--plugin", str(EXAMPLE), "--devices", "cpu"]) == 0
        return capsys.readouterr().out

    folder, prose = checkpoint("olmo2"), ROOT / "benchmarks" / "prose.txt"
    with seamline.load(folder, devices="cpu", plugin=EXAMPLE) as llm:
        text = llm.generate("The river", max_tokens=6, temperature=0).text
    greedy = ("--raw", "-p", "The river", "-n", 6, "--temp", 0)
    assert output("run", folder, *greedy).rstrip("\n") == text.rstrip("\n")
    assert json.loads(output("plan", folder, "--json"))["architecture"] == "olmo2"
    assert "post_ffw_norm" in output("graph", folder)
    assert output("check", folder)
    assert json.loads(output("bench", folder, "-p", 8, "-n", 2, "-r", 1, "--json"))["decode_tps"] > 0
    assert "perplexity" in output("perplexity", folder, "-f", prose).lower()
    assert execute(["quantize", str(folder), str(tmp_path / "a.gguf"), "f32", "--plugin", str(EXAMPLE)]) == 0
    capsys.readouterr()
    assert output("run", tmp_path / "a.gguf", *greedy).rstrip("\n") == text.rstrip("\n")


@pytest.mark.parametrize("devices", ["cpu", "sim"])
def test_an_op_of_its_own_runs_on_the_host_and_the_plan_says_so(devices, plugin):
    options = {"devices": devices, "plugin": plugin(WITH_OWN_OP)}
    assert worst_kl(expected_logits(olmo()), logits_of(olmo(), **options)) < KL_LIMIT
    plan = seamline.plan(olmo(), **options)
    rows = plan.why(".")
    assert {(r["device"], r["reason"][:9]) for r in rows if r["op"] == "plain_norm"} == {("reference", "fell back")}
    assert {r["device"].partition(":")[0] for r in rows if re.search("attention|linear", r["op"])} == {devices}
    assert any("plain_norm" in warning for warning in plan.warnings)
    with pytest.raises(seamline.UnsupportedError, match="plain_norm"):
        seamline.plan(olmo(), strict=True, **options)


@pytest.mark.programs
def test_the_guides_olmo_runs_a_gguf(plugin):
    assert worst_kl(expected_logits(olmo()), logits_of(gguf_of(olmo()), plugin=plugin(WITH_OWN_OP))) < KL_LIMIT


@pytest.mark.parametrize(
    ("line", "kind", "message"),
    [
        ('x = x + g.linear(x, block["ffn_up"])', seamline.GraphError, r"add of .*f32\[T,64\].*f32\[T,96\]"),
        ("x = x % x", seamline.GraphError, r"(?s)TypeError: unsupported operand.*where x is f32\[T,64\]"),
        ("x = g.rmsnorm(x)", seamline.GraphError, r"AttributeError: .*rmsnorm"),
        (
            'x = x * block["ffn_nrom"]',
            seamline.ModelFileError,
            r"lacks the tensor blk\.0\.ffn_nrom\.weight.*ffn_norm\.weight meant",
        ),
        (
            "x = self_attention(g, p, block, step, g.slice(x, 0, 32))",
            seamline.ModelFileError,
            r"\[64, 64\].*\[64, 32\].*Check the width of the value",
        ),
        ('x = x * p.number("scale")', seamline.ModelFileError, r"scale is missing.*give it a default.*`settings`"),
        ('x = x * block["attn_sinks"]', seamline.ModelFileError, r"lacks the tensor.*w\.get.*`names`"),
    ],
)
def test_a_mistake_is_shown_with_the_users_line(line, kind, message, myarch, plugin):
    path = plugin(MYARCH, FEED_FORWARD, line)
    with pytest.raises(kind, match=message) as caught:
        seamline.plan(myarch, plugin=path)
    assert f"at {path}:11: {line}" in str(caught.value)
    assert str(caught.value).count("\n  at ") == 1
    assert "again" not in str(caught.value)


@pytest.mark.parametrize(("old", "found"), [("return ", "None"), ("x = g.rms_norm(g.take", r"f32\[T,384\]")])
def test_a_wrong_result_is_shown_with_the_users_function(old, found, myarch, plugin):
    path = plugin(MYARCH, old, "_ = " + old.partition("= ")[2])
    with pytest.raises(seamline.GraphError, match=rf"(?s)f32\[R,vocabulary\], not .*{found}.*at .*myarch\.py:6"):
        seamline.plan(myarch, plugin=path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ('settings=lambda config: {"width": config.integer("dim")}', r"dim is missing.*with_defaults"),
        ('settings=lambda config: {"block_count": 2}', r"context_length is missing.*`settings`"),
        ('{"output_norm": Source("norm", transpose=True)}', r"norm.weight is f32\[64\].*Correct its Source"),
        ('{"output": Source("lm_head", shape=(-1, 7))}', r"gives the shape \[-1, 7\].*Correct its Source"),
        ('{"output": Source("lm_head", rows=slice(400))}', r"tall enough.*Correct its Source"),
        ('{"output": Source("lm_head", rows=2)}', r"must be a slice"),
        ('{"output": Source("lm_head", half=0, rows=slice(2))}', r"only one of them"),
    ],
)
def test_a_mistake_in_a_checkpoint_has_a_remedy_for_its_author(fields, message, myarch, plugin):
    code = f"from seamline.models import Checkpoint, Source\n{MYARCH}"
    with pytest.raises(seamline.SeamlineError, match=message) as caught:
        seamline.plan(myarch, plugin=plugin(code, '"myarch"', f'"myarch", checkpoint=Checkpoint(["myarch"], {fields})'))
    assert "again" not in str(caught.value)


def test_built_in_architectures_use_only_what_plugins_may():
    public = {(1, None): seamline.models.__all__, (2, "graph"): seamline.graph.__all__}
    files = list((ROOT / "models").glob("[a-z]*.py"))
    assert len(files) == len({each.name for each in registered() if each.built_in})
    family = {path.stem for path in files}
    for path in files:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level and node.module not in family:
                names = {each.name for each in node.names} - family
                assert names <= set(public.get((node.level, node.module), ())), path.name
            assert not (isinstance(node, ast.Attribute) and node.attr.startswith("_")), path.name


def test_a_mistake_in_the_settings_function_is_shown_with_its_line(myarch, plugin):
    mapping = '"myarch", checkpoint=seamline.models.Checkpoint(["myarch"], settings=lambda config: config["width"])'
    with pytest.raises(seamline.GraphError, match=r"(?s)TypeError.*myarch\.py:6"):
        seamline.plan(myarch, plugin=plugin(MYARCH, '"myarch"', mapping))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-1, keepdims=True)\n", "-1)\n", r"(?s)plain_norm of \[80, 64\]: ValueError.*myarch\.py:17: centred ="),
        ("return centred /", "return centred[:, :8] /", r"plain_norm.*\(80, 64\).*\(80, 8\)"),
        ("def evaluate", "def evalute", r"PlainNorm has no NumPy definition"),
        ("def infer", "def inferr", r"(?s)PlainNorm has no type rule.*myarch\.py:25"),
        ("        return x\n", "        return x.shape\n", r"(?s)type rule of PlainNorm.*myarch\.py:25"),
    ],
)
def test_a_mistake_in_an_op_is_one_error(old, new, message, plugin):
    with pytest.raises(seamline.SeamlineError, match=message):
        logits_of(olmo(), plugin=plugin(WITH_OWN_OP, old, new))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x = 1\ndef build(:\n", r"(?s)SyntaxError.*myarch\.py:2: def build\(:"),
        ("x = 1\nimport absent_dependency\n", r"(?s)ModuleNotFoundError.*myarch\.py:2: import absent"),
        ("import sys\nsys.exit(0)\n", r"(?s)SystemExit.*myarch\.py:2"),
        ("\0\1 weights", r"myarch\.py failed"),
        ("def build(g, p, w, step): ...", r"adds no architecture.*docs/architectures\.md"),
        ("import seamline\n@seamline.architecture\ndef build(): ...", r"(?s)needs a name.*myarch\.py:2"),
        ("from seamline.models import Checkpoint\nCheckpoint('myarch')", r"(?s)must be a list.*myarch\.py:2"),
        (MYARCH + "1 / 0", r"ZeroDivisionError"),
    ],
)
def test_a_broken_plugin_file_is_one_error(code, message, myarch, plugin, capsys):
    assert execute(["plan", str(myarch), "--plugin", str(plugin(code))]) == 1
    error = capsys.readouterr().err
    assert re.search(message, error)
    assert error.startswith("error: The plugin")
    assert "myarch" not in [each.name for each in registered()]


def test_an_absent_plugin_is_reported_before_the_model_is_looked_for(tmp_path):
    for path in (tmp_path / "absent.py", tmp_path):
        with pytest.raises(seamline.OptionError, match=r"The plugin .* cannot be read"):
            seamline.load(tmp_path / "absent.gguf", plugin=path)


@pytest.mark.parametrize("devices", ["reference", "cpu", "sim"])
def test_a_plugin_declares_state_and_gets_its_reuse(devices, plugin, tmp_path):
    """The guide's running mean, against the same sums in float64."""
    source = MYARCH.replace('"myarch"', '"llama"').replace(
        "embed(g, p, w, step)", "mean(g, step, embed(g, p, w, step))"
    )
    path, tokens = write_tiny(tmp_path / "a.gguf"), list(range(40))
    table = next(each.data for each in GGUFReader(path).tensors if each.name == "token_embd.weight").astype(np.float64)

    def averaged(name, data):
        if name == "token_embd.weight":
            data[:40] = [sum(0.1 * 0.9 ** (t - s) * table[s] for s in range(t + 1)) for t in tokens]

    plain = plugin(MYARCH.replace('"myarch"', '"llama"'))
    expected = exact_logits(write_tiny(tmp_path / "b.gguf", edit=averaged), tokens, plugin=plain)
    with seamline.load(path, plugin=plugin(source + RUNNING_MEAN), devices=devices, batch=16, strict=True) as llm:
        assert worst_kl(expected, llm.logits(tokens)) < KL_LIMIT
        assert sum(device["state"] for device in llm.plan.to_dict()["devices"]) == 64 * 4
        assert llm.generate([*tokens, 7], max_tokens=1).cached_tokens == 40
