"""A second start takes its phases from disk, and is the same in every other way."""

import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from source_tree import copy_source
from tiny_gguf import LLAMA, some_tokens, write_tiny
from tiny_models import BUILT_IN, TOKENS, checkpoint, quick_for

import seamline
from seamline.backends.cpu.kernel_cache import CACHE_VARIABLE
from seamline.engine import plan_cache
from seamline.engine.plan_cache import SWITCH_VARIABLE
from seamline.passes import pipeline

TOKENS_OF_TINY = list(map(int, some_tokens(20)))
REWRITE = "import seamline\n\n@seamline.rewrite\ndef nothing(node, context):\n    return None\n"


@pytest.fixture(autouse=True)
def entries(monkeypatch, tmp_path):
    """Those that a test has written, apart from the kernels, which tests share."""
    stored = {}

    class Store:
        read, write = stored.get, stored.__setitem__

    monkeypatch.delenv(SWITCH_VARIABLE)
    monkeypatch.setattr(plan_cache, "kernel_cache", Store)
    return stored


@pytest.fixture
def start(monkeypatch):
    """Gives how many graphs went through the passes, the plan, and logits."""

    def run(model, tokens=TOKENS_OF_TINY, **options):
        compiled, real = [], pipeline.run_passes
        with monkeypatch.context() as patch:
            patch.setattr(pipeline, "run_passes", lambda *arguments: compiled.append(0) or real(*arguments))
            llm = seamline.load(model, **{"devices": "cpu@4GiB", "threads": 2} | options)
        with llm:
            reply = llm.generate(tokens, max_tokens=3, temperature=0, ignore_eos=True, logprobs=2)
            graphs = [str(phase.graph) for phase in llm.plan.phases.values()]
            plan = replace(llm.plan, may_measure=False).to_dict() | {"estimate": None}
            return len(compiled), (plan, graphs, llm.memory(), llm.logits(tokens).tobytes(), reply.logprobs)

    return run


@pytest.mark.parametrize("name", quick_for(BUILT_IN, "llama", "gemma3_text", "qwen3_moe", "qwen3_next", "deepseek_v3"))
def test_a_second_start_runs_no_pass_and_gives_the_same_bits(start, name):
    (first, wanted), (second, found) = (start(checkpoint(name), list(TOKENS[:40])) for _ in range(2))
    assert (first, second) == (2, 0)
    assert found == wanted


@pytest.mark.parametrize(
    "change",
    [
        {"threads": 3},
        {"context": 128},
        {"precision": "high"},
        {"cache_type_k": "f32"},
        {"flash_attn": "off"},
        {"rope_freq_base": 77.0},
        {"quantize": "q4_0"},
        {"devices": "cpu@4GiB/no-attention"},
        {"devices": "reference@4GiB", "threads": None},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::seamline.SeamlineWarning")
def test_other_options_are_planned_anew(start, tiny, change, monkeypatch):
    start(tiny)
    compiled, found = start(tiny, **change)
    monkeypatch.setenv(SWITCH_VARIABLE, "off")
    assert (compiled, found) == start(tiny, **change)


def test_so_are_another_instruction_set_and_other_code(start, tiny, monkeypatch):
    start(tiny)
    monkeypatch.setenv("SEAMLINE_CPU_ISA", "portable")
    assert start(tiny)[0] == 2
    (path, size, changed), *others = plan_cache._source_stamps()
    assert pipeline.__file__ in [each[0] for each in others]
    monkeypatch.setattr(plan_cache, "_source_stamps", lambda: [(path, size, changed + 1), *others])
    assert start(tiny)[0] == 2


def test_so_is_a_file_whose_header_changed_though_its_time_did_not(start, tmp_path):
    file = write_tiny(tmp_path / "model.gguf")
    before, facts = start(file), file.stat()
    write_tiny(file, replace(LLAMA, extra_keys={**LLAMA.extra_keys, "rope.freq_base": 50.0}))
    os.utime(file, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    after = start(file)
    assert after[0] == 2 and after[1] != before[1]


def test_fitting_still_sees_the_memory_that_is_free_now(start, tmp_path, monkeypatch):
    file = write_tiny(tmp_path / "model.gguf", replace(LLAMA, context=1 << 17))
    roomy = start(file)[1][0]
    (host,) = roomy["devices"]
    devices = f"cpu@{(host['weights'] + host['compute'] + host['cache'] // 2) >> 20}MiB"
    _, tight = start(file, devices=devices)
    assert tight[0]["context"] < roomy["context"]
    monkeypatch.setenv(SWITCH_VARIABLE, "off")
    assert tight == start(file, devices=devices)[1]


def test_what_has_other_code_or_a_card_is_not_kept(start, tiny, tmp_path, entries):
    (plugin := tmp_path / "plugin.py").write_text(REWRITE)
    start(tiny, plugin=[plugin])
    start(tiny, devices="sim")
    start(tiny, draft=str(tiny))
    seamline.plan(tiny, devices="cpu")
    assert not entries


def test_the_switch_is_on_or_off(start, tiny, entries, monkeypatch):
    monkeypatch.setenv(SWITCH_VARIABLE, "off")
    assert [start(tiny)[0], start(tiny)[0], entries] == [2, 2, {}]
    monkeypatch.setenv(SWITCH_VARIABLE, "never")
    with pytest.raises(seamline.OptionError, match="SEAMLINE_PLAN_CACHE is 'never'; it must be on or off"):
        start(tiny)


def test_another_process_starts_from_it_without_the_slow_imports_and_mends_a_damaged_one(tiny, tmp_path):
    def run(hash_seed):
        flags = ["--raw", "-p", "the", "-n", "6", "--temp", "0", "--ignore-eos", "--devices", "cpu"]
        script = "import sys\nfrom seamline.cli.main import execute\nexecute(sys.argv[1:])\nprint('|', *sys.modules)"
        environment = os.environ | {CACHE_VARIABLE: str(tmp_path), "PYTHONHASHSEED": hash_seed}
        printed = subprocess.check_output([sys.executable, "-c", script, "run", tiny, *flags], env=environment)
        reply, _, modules = printed.rpartition(b"|")
        return reply, set(modules.decode().split())

    (wanted, first), (found, second) = run("1"), run("2")
    assert found == wanted
    assert "seamline.passes.pipeline" in first - second
    assert not second & {"pydantic", "rich", "gguf", "huggingface_hub", "importlib.metadata", "seamline.models.qwen3"}
    (entry,) = tmp_path.glob("kernels/plan_*")
    entry.write_bytes(entry.read_bytes()[:-100])
    assert run("3") == (wanted, first)
    assert run("4") == (wanted, second)


def test_a_process_whose_source_has_changed_keeps_nothing_and_an_editors_lock_is_no_source(tiny, tmp_path):
    copy_source(package := tmp_path / "seamline")
    for lock in ("models/.#llama.py", "backends/cpu/.#jit.py"):
        (package / lock).symlink_to("nobody")
    time.sleep(1.1)  # a process's start is known to a second

    def entries_after(edit):
        script = f"import os, seamline; seamline.plan({str(tiny)!r}); {edit}; seamline.load({str(tiny)!r}).close()"
        environment = os.environ | {CACHE_VARIABLE: str(tmp_path / "cache")}
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
        return list(tmp_path.glob("cache/kernels/plan_*"))

    kept = entries_after("pass")
    assert len(kept) == 1
    assert entries_after("os.utime('seamline/models/llama.py')") == kept
