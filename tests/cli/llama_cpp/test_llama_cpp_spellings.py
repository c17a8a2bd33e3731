import os
import shlex
from dataclasses import replace

import pytest

from seamline.engine import loading
from seamline.errors import SeamlineError
from seamline.options import Options


@pytest.fixture
def understood(cli, monkeypatch):
    """The model and the options that a command line hands to the engine."""

    def parse(*arguments):
        calls = []

        def record(model, **options):
            calls.append((model, Options(**options)))
            raise SeamlineError("far enough")

        monkeypatch.setattr(loading, "plan", record)
        assert cli("plan", *arguments).err.endswith("error: far enough\n")
        return calls[0]

    return parse


SPELLINGS = {
    "-c 64|--ctx-size 64|--ctx_size=64|--context 64": {"context": 64},
    "-c 0": {"context": 0},
    "-ub 64|--ubatch-size 64|--batch 64|-b 64|--batch-size 64|-b 64 -ub 128|-b 128 -ub 64": {"batch": 64},
    "-b 2048|-b 512|-ngl auto|-fa auto|-sm layer|--kv-offload|-kvo": {},
    "-b 2048 -ub 1024": {"batch": 1024},
    "-np 4|--parallel 4": {"parallel": 4},
    "-ngl 2|--n-gpu-layers 2|--n_gpu_layers 2|--gpu-layers=2": {"gpu_layers": 2},
    "--n_gpu_layers -1|-ngl -1|-ngl all": {"gpu_layers": -1},
    "-ts 0,49,0|--tensor-split 0/49/0": {"tensor_split": (0, 49, 0)},
    "-ot exps=CPU -ot blk.1=CUDA0|-ot exps=CPU,blk.1=CUDA0": {"override_tensor": ["exps=CPU", "blk.1=CUDA0"]},
    "--n-cpu-moe 3|-ncmoe 3|--cpu-moe 3": {"cpu_moe": 3},
    "-ctk q8_0 -ctv Q4_0": {"cache_type_k": "q8_0", "cache_type_v": "q4_0"},
    "-nkvo|--no-kv-offload": {"kv_offload": False},
    "-fa|-fa on|-fa 1|--flash-attn|--flash_attn=on": {"flash_attn": "on"},
    "-fa off|-fa 0": {"flash_attn": "off"},
    "-fa -c 64": {"flash_attn": "on", "context": 64},
    "--isq q4k|--isq Q4K|--quantize Q4_K": {"quantize": "q4_k"},
    "-t 3": {"threads": 3},
    "--lora a --lora b|--lora a,b|--lora-scaled a:1,b:1.0|--lora a --lora-scaled b 1": {"lora": ["a", "b"]},
    "--lora-scaled a -.5 --lora b|--lora-scaled=a:-0.5 --lora b": {"lora": [("a", -0.5), "b"]},
    "--lora-scaled o/r:F16 2|--lora-scaled o/r:F16:2": {"lora": [("o/r:F16", 2)]},
    "--lora a --lora-init-without-apply": {"lora": [("a", 0)]},
    "-mm p|--mmproj p|--vision --mmproj p": {"mmproj": "p"},
    "--vision": {"mmproj": True},
    "--no-mmproj|--no-mmproj-auto|--vision --no-mmproj": {"mmproj": False},
    "--mmproj-auto|--no-mmproj --mmproj-auto|--pooling rank|--embeddings|--reranking": {},
    "--pooling cls": {"pooling": "cls"},
    "-sm none --main-gpu 1|--split-mode none -mg 1": {"split_mode": "none", "main_gpu": 1},
    "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 128": {
        "rope_scaling": "yarn",
        "rope_scale": 4,
        "yarn_orig_ctx": 128,
    },
    "--rope-freq-base 1e6 --rope-freq-scale 0.5": {"rope_freq_base": 1e6, "rope_freq_scale": 0.5},
    "-t -1|--threads 0|-t 3 -t -1|-np -1|-ts 0|--rope-freq-base 0.0|--yarn-orig-ctx 0|--yarn-beta-fast -1.0": {},
    "-sm row|-tb 4|--mlock|--no-mmap|--no-warmup|--color|--color off|--no-context-shift|--mirostat 0": {},
    "-dev none|--device cpu": {"devices": "cpu"},
    "-dev CUDA1,CUDA0|--device CUDA1/CUDA0": {"devices": "cuda:1,cuda:0"},
    "--cpu-moe|-cmoe": {"cpu_moe": 1 << 31},
    "-hfd a/b:Q8_0|-md a/b:Q8_0": {"draft": "a/b:Q8_0"},
    "-md a/b:Q4_0 --spec-type draft-simple|--spec-type none -md a/b:Q4_0": {"draft": "a/b:Q4_0"},
    "--spec-default|--spec-type ngram-mod": {"draft": "lookup"},
    "--serve|--serve -np -1": {"parallel": 4},
    "--serve -np 1": {"parallel": 1},
    "-np 8 --serve": {"parallel": 8},
}


@pytest.mark.parametrize(
    ("flags", "meant"), [(flags, meant) for all_flags, meant in SPELLINGS.items() for flags in all_flags.split("|")]
)
def test_a_spelling_means_its_option_before_or_after_the_model(understood, flags, meant):
    wanted = ("m.gguf", replace(Options(), **meant))
    assert understood("m.gguf", *flags.split()) == wanted
    assert understood(*flags.split(), "m.gguf") == wanted


@pytest.mark.parametrize("flag", ["-m", "--model", "-hf", "--hf-repo", "--"])
def test_ways_to_name_the_model(understood, flag):
    assert understood("-fa", flag, "owner/repo:Q4_K_M")[0] == "owner/repo:Q4_K_M"
    assert understood(flag, "-odd.gguf")[0] == "-odd.gguf"


@pytest.mark.parametrize("flags", ["-hf a/b -hff x/c.gguf", "-hff x/c.gguf -hf a/b:Q8_0", "a/b --hf-file=x/c.gguf"])
def test_a_file_in_a_repository_takes_the_place_of_its_tag(understood, flags):
    assert understood(*flags.split())[0] == "a/b:x/c.gguf"


def test_the_hubs_client_gets_its_flags_and_the_token_is_not_shown(cli, tiny):
    status, out, err = cli("plan", tiny, "-hft", "hf_secret", "--offline")
    assert (status, os.environ["HF_TOKEN"], os.environ["HF_HUB_OFFLINE"]) == (0, "hf_secret", "1")
    assert "hf_secret" not in out + err


@pytest.mark.parametrize(
    ("variables", "flags", "model", "meant"),
    [
        ("MODEL=e.gguf CTX_SIZE=64 N_GPU_LAYERS=all", "", "e.gguf", {"context": 64, "gpu_layers": -1}),
        ("MODEL=e.gguf CTX_SIZE=64 THREADS=3", "m.gguf --context 32 -t -1", "m.gguf", {"context": 32}),
        ("HF_REPO=a/b HF_FILE=c.gguf", "", "a/b:c.gguf", {}),
        ("HF_REPO=a/b HF_FILE=c.gguf", "-m m.gguf", "m.gguf", {}),
        ("MODEL=e.gguf", "-hf a/b", "a/b", {}),
        ("KV_OFFLOAD=off CPU_MOE=true", "m.gguf", "m.gguf", {"kv_offload": False, "cpu_moe": 1 << 31}),
        ("KV_OFFLOAD=1 NO_KV_OFFLOAD=0", "m.gguf", "m.gguf", {"kv_offload": False}),
        ("NO_KV_OFFLOAD=1 CPU_MOE=0 CTX_SIZE=", "m.gguf -kvo", "m.gguf", {}),
        ("ROPE_SCALE=2", "m.gguf --rope-freq-scale 0.25", "m.gguf", {"rope_freq_scale": 0.25}),
        ("PORT=1 TEMPERATURE=0 SSL_KEY_FILE=key.pem", "m.gguf", "m.gguf", {}),
        ("N_PARALLEL=2 PORT=1", "m.gguf --serve", "m.gguf", {"parallel": 2}),
    ],
)
def test_variables_fill_in_what_the_command_line_leaves_open(understood, variables, flags, model, meant):
    os.environ.update(f"LLAMA_ARG_{each}".split("=") for each in variables.split())
    assert understood(*flags.split()) == (model, replace(Options(), **meant))


@pytest.mark.parametrize(
    ("variable", "status", "message"),
    [
        ("CTX_SIZE=64", 0, "note: taken from the environment: LLAMA_ARG_CTX_SIZE."),
        ("MLOCK=1", 0, "LLAMA_ARG_MLOCK changes nothing: "),
        ("CONTEXT=64", 0, "warning: LLAMA_ARG_CONTEXT stands for no flag"),
        ("SSL_KEY_FILE=key.pem", 1, "error: LLAMA_ARG_SSL_KEY_FILE is not supported: "),
        ("KV_OFFLOAD=maybe", 1, "error: LLAMA_ARG_KV_OFFLOAD is 'maybe'"),
    ],
)
def test_no_variable_acts_in_silence(cli, tiny, variable, status, message):
    os.environ.update([f"LLAMA_ARG_{variable}".split("=")])
    done = cli("plan", "--serve", tiny)
    assert done.status == status and done.err.startswith(message) and done.err.count("\n") == 1


@pytest.mark.parametrize(
    ("line", "refused", "nearest"),
    [
        ("run --mirostat 2", "--mirostat 2", "--min-p"),
        ("run --dry-multiplier 0.8", "--dry-multiplier 0.8", "--repeat-penalty"),
        ("run --samplers 'temperature;top_k'", "--samplers temperature;top_k", "--top-k 0"),
        ("run --context-shift", "--context-shift", "-c"),
        ("run --chat-template chatml", "--chat-template", "--chat-template-file"),
        ("run --audio a.wav", "--audio", "only text and images"),
        ("plan -ctk q5_1", "-ctk q5_1", "q8_0"),
        ("plan -dev Vulkan0", "-dev Vulkan0", "-dev CUDA0"),
        ("bench -t 4,8", "-t 4,8", "once for each"),
        ("bench -p 128-512*2", "-p 128-512*2", "once for each"),
        ("bench -o json", "-o json", "--json"),
        ("perplexity --kl-divergence", "--kl-divergence", "--against"),
    ],
)
def test_what_would_change_the_result_is_refused_with_its_nearest_equivalent(cli, line, refused, nearest):
    status, out, err = cli(*shlex.split(line))
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith(f"error: {refused} is not supported: ") and nearest in err


def test_special_values_and_idle_flags_leave_the_reply_as_it_is(cli, tiny):
    plain = ("run", tiny, "--devices", "reference", "--raw", "-p", "x", "-c", 32, "--ignore-eos", "-s", 1)
    done = cli(*plain, "--top-k", -1, "-n", -2, "-t", -1, "--mlock", "-tb", 2)
    assert done.out == cli(*plain, "--top-k", 0).out != cli(*plain, "--top-k", 2).out
    assert done.err.startswith("--mlock changes nothing: ") and "\n-tb changes nothing: " in done.err


def test_a_command_line_of_llama_bench(cli, tiny):
    flags = "-p 4 -n 2 -r 1 -fa 1 -mmp 0 -nkvo 0 -embd 0 -ts 0 -sm layer -o md --progress --devices reference --json"
    figures = cli("bench", "-m", tiny, *flags.split()).json
    assert (figures["prompt"], figures["generate"], len(figures["decode_runs"])) == (4, 2, 1)


@pytest.mark.parametrize("flag", ["-cb", "--cont-batching", "--jinja"])
def test_flags_that_are_always_on_say_so(cli, tiny, flag):
    status, out, err = cli("plan", tiny, "--devices", "cpu@1GiB", flag)
    assert (status, out) == (0, cli("plan", tiny, "--devices", "cpu@1GiB").out)
    assert err.startswith(flag) and err.endswith("is always on.\n")


@pytest.mark.parametrize("flag", ["-tx", "-t4", "-cpu", "-nglx", "--ctx", "--mlocks"])
def test_an_unknown_flag_is_refused_by_its_whole_name(cli, tiny, flag):
    status, out, err = cli("run", tiny, flag, 4)
    assert (status, out) == (1, "")
    assert err.startswith(f"error: `seamline run` has no flag {flag}. ")


@pytest.mark.parametrize("text", ["-tb", "--help", "--", "-cb", "-m", "--n_gpu_layers=3"])
def test_a_value_that_looks_like_a_flag_stays_a_value(cli, tiny, text):
    flags = ("run", tiny, "--devices", "reference", "--raw", "--temp", 0, "-n", 4)
    status, out, err = cli(*flags, "-p", text)
    assert (status, out) == (0, cli(*flags, piped=text.encode()).out)
    assert err.startswith(f"[prompt: {len(text)} tokens")


@pytest.mark.parametrize("command", ["run", "plan", "graph", "check", "bench"])
def test_help_lists_each_command_and_its_spellings(cli, command):
    assert f"\n  {command} " in cli().out
    status, out, _ = cli(command, "-h")
    assert status == 0 and f"Usage: seamline {command}" in out and "-ngl" in out
