"""Drafts save steps, and never change a reply."""

import json
from dataclasses import replace

import numpy as np
import pytest
from batching_support import Client, assert_matches_reference, is_at_rest
from gguf import GGUFReader
from tiny_gguf import (
    HYBRID,
    LLAMA,
    WINDOWED,
    planned_memory,
    quieten,
    some_tokens,
    with_a_good_guesser,
    with_mtp,
    write_tiny,
)

import seamline
from seamline.cli.main import execute
from seamline.engine import loading
from seamline.engine.batching import generation
from seamline.engine.llm import batcher_of
from seamline.engine.speculative import odds, short_head
from seamline.engine.speculative.lookup import Lookup
from seamline.scheduler.cache.snapshots import Markers
from seamline.scheduler.runner import Runner

GREEDY = {"temperature": 0, "max_tokens": 90, "ignore_eos": True}
SEEDED = {**GREEDY, "temperature": 0.3, "seed": 5, "repeat_penalty": 1.1}
PROMPTS = [some_tokens(30 + 9 * seed, seed) for seed in range(4)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def blur(name, data):
        quieten(name, data)
        data *= 0.7 if "ffn_down" in name else 1

    folder = tmp_path_factory.mktemp("speculation")
    return {
        "full": write_tiny(folder / "full.gguf", LLAMA, quieten),
        "blurred": write_tiny(folder / "blurred.gguf", LLAMA, blur),
        "window": write_tiny(folder / "window.gguf", WINDOWED, quieten),
    }


@pytest.fixture
def no_lookup(monkeypatch):
    monkeypatch.setattr(Lookup, "chance", lambda *_: 0)


def replies_and_counts(model, sampling, prompts=PROMPTS, **options):
    with seamline.load(model, **options) as llm:
        replies = [(reply.tokens, reply.text, reply.finish_reason) for reply in llm.generate_many(prompts, **sampling)]
        assert is_at_rest(llm) and llm.memory() == planned_memory(llm.plan)
        return replies, batcher_of(llm).counts()


@pytest.mark.parametrize("sampling", [GREEDY, SEEDED], ids=["greedy", "seeded"])
@pytest.mark.parametrize("options", [{}, {"parallel": 3, "context": 192, "batch": 32}], ids=["alone", "crowded"])
def test_a_draft_model_that_is_often_wrong_changes_no_token(models, sampling, options, monkeypatch):
    monkeypatch.setattr(odds, "_USUAL_GUESS", 0.01)
    wanted, plain = replies_and_counts(models["full"], sampling, **options)
    found, counts = replies_and_counts(models["full"], sampling, draft=models["blurred"], **options)
    assert found == wanted
    assert 20 < counts.accepted_tokens < counts.drafted_tokens and counts.steps < plain.steps
    assert counts.generated_tokens == plain.generated_tokens == 360


@pytest.mark.parametrize(("name", "most"), [("full", 3), ("window", 15)])
def test_a_model_that_drafts_for_itself_is_always_right(models, name, most, no_lookup, monkeypatch):
    monkeypatch.setattr(odds, "_USUAL_GUESS", 0.01)
    wanted, _ = replies_and_counts(models[name], GREEDY)
    found, counts = replies_and_counts(models[name], GREEDY, draft=models[name], draft_tokens=most)
    assert found == wanted and counts.accepted_tokens == counts.drafted_tokens
    assert 90 / (most + 1) < counts.steps / 4 <= 90 / (most + 1) + 4


def test_a_draft_model_of_another_architecture_that_never_hits_is_seldom_asked(models, no_lookup):
    sampling = GREEDY | {"max_tokens": 400}
    wanted, _ = replies_and_counts(models["window"], sampling, PROMPTS[:1])
    found, counts = replies_and_counts(models["window"], sampling, PROMPTS[:1], draft=models["full"])
    assert found == wanted and 0 < counts.drafted_tokens < 20


@pytest.mark.parametrize("name", ["full", "window"])
def test_drafts_that_go_wrong_at_any_place_leave_the_cache_right(models, name, monkeypatch):
    wanted, _ = replies_and_counts(models[name], SEEDED, PROMPTS[:1])
    truth, random = PROMPTS[0] + wanted[0][0], np.random.default_rng(0)

    def spoiled(self, tokens, count):
        return [token ^ (random.random() < 0.2) for token in truth[len(tokens) :][:count]]

    monkeypatch.setattr(Lookup, "chance", lambda *_: 0.8)
    monkeypatch.setattr(Lookup, "guesses", spoiled)
    with seamline.load(models[name], draft="lookup", batch=32) as llm:
        assert llm.generate(PROMPTS[0], **SEEDED).tokens == wanted[0][0]
        counts = batcher_of(llm).counts()
        assert 30 < counts.accepted_tokens < counts.drafted_tokens
        assert llm.generate([*truth, 1], max_tokens=1).cached_tokens == len(truth) - 1


def test_a_stop_string_or_a_full_context_inside_a_draft_ends_the_reply_there(models):
    model, prompts = models["full"], PROMPTS[:1]
    ((_, text, _),), _ = replies_and_counts(model, GREEDY, prompts)
    for sampling, reason in (({"stop": text[20:24]}, "stop"), ({"max_tokens": None}, "length")):
        wanted, _ = replies_and_counts(model, GREEDY | sampling, prompts, context=96)
        assert replies_and_counts(model, GREEDY | sampling, prompts, context=96, draft=model)[0] == wanted
        assert wanted[0][2] == reason


def test_lookup_copies_from_the_prompt_of_a_real_model():
    text = "The committee met on Tuesday to review the harbour budget, and agreed to repair the northern pier first."
    prompts = [[{"role": "user", "content": f"Repeat this sentence exactly: {text}"}]]
    model, options = "HuggingFaceTB/SmolLM2-135M-Instruct", {"quantize": "q8_0", "context": 256}
    wanted, plain = replies_and_counts(model, {"temperature": 0, "max_tokens": 24}, prompts, **options)
    found, counts = replies_and_counts(model, {"temperature": 0, "max_tokens": 24}, prompts, draft="lookup", **options)
    assert found == wanted and counts.steps < 0.6 * plain.steps


def test_lookup_guesses_where_the_draft_model_fails(models):
    sampling = GREEDY | {"max_tokens": 200}
    wanted, plain = replies_and_counts(models["window"], sampling, PROMPTS[:1])
    found, counts = replies_and_counts(models["window"], sampling, PROMPTS[:1], draft=models["full"])
    assert found == wanted and counts.steps < plain.steps / 2


@pytest.mark.parametrize("draft", ["auto", "blurred"])
def test_real_timings_change_no_token(models, draft, timed_drafts):
    wanted, _ = replies_and_counts(models["full"], GREEDY, parallel=2)
    found, counts = replies_and_counts(models["full"], GREEDY, parallel=2, draft=models.get(draft, draft))
    assert found == wanted and counts.drafted_tokens


@pytest.mark.parametrize(("snapshots", "guesses"), [(16, True), (0, False)])
def test_auto_takes_no_memory_and_guesses_with_the_states_that_lie_unused(tmp_path, snapshots, guesses):
    model, sampling = write_tiny(tmp_path / "a.gguf", HYBRID, quieten), GREEDY | {"logit_bias": {7: 100}}
    plans = [planned_memory(seamline.plan(model, snapshots=snapshots, draft=draft)) for draft in (None, "auto")]
    assert plans[0] == plans[1] != planned_memory(seamline.plan(model, snapshots=snapshots, draft="lookup"))
    wanted, _ = replies_and_counts(model, sampling, PROMPTS[:2], snapshots=snapshots)
    found, counts = replies_and_counts(model, sampling, PROMPTS[:2], snapshots=snapshots, draft="auto")
    assert found == wanted and (counts.accepted_tokens > 100) == guesses


@pytest.mark.parametrize(
    "options", [{"draft": "none"}, {"draft": "auto", "devices": "sim"}, {"draft": "auto", "batch": 1}]
)
def test_nothing_is_guessed_when_that_is_off_inexact_or_has_no_room(models, options):
    sampling = GREEDY | {"logit_bias": {7: 100}, "max_tokens": 20}
    assert replies_and_counts(models["full"], sampling, PROMPTS[:1], draft="auto")[1].drafted_tokens
    assert not replies_and_counts(models["full"], sampling, PROMPTS[:1], **options)[1].drafted_tokens
    said = any("no drafts" in hint for hint in seamline.plan(models["full"], **options).hints)
    assert said == (options["draft"] == "auto")


@pytest.mark.parametrize(
    ("flags", "wanted"), [((), "auto"), (("--draft", "none"), "none"), (("--spec-type", "none"), "none")]
)
def test_run_drafts_unless_it_is_told_not_to(models, flags, wanted, monkeypatch):
    seen, load = [], loading.load_for_text
    monkeypatch.setattr(loading, "load_for_text", lambda *a, **k: seen.append(k["draft"]) or load(*a, **k))
    assert execute(["run", str(models["full"]), "--raw", "-p", "Hello", "-n", "3", *flags]) == 0
    assert seen == [wanted]


@pytest.mark.parametrize("devices", ["cpu", "sim"])
@pytest.mark.parametrize("drafter", ["model", "mtp"])
@pytest.mark.parametrize(("token", "phase"), [(7, True), (200, False)], ids=["common", "rare"])
def test_a_drafter_reads_only_the_common_tokens_of_its_head_while_the_reply_keeps_to_them(
    tmp_path, devices, drafter, token, phase, no_lookup, monkeypatch
):
    monkeypatch.setattr(short_head, "COMMON_TOKENS", 96)
    model = write_tiny(tmp_path / "a.gguf", with_mtp(HYBRID), with_a_good_guesser)
    widths, output = set(), Runner.output

    def spy(self, name, *others):
        values = output(self, name, *others)
        widths.add(values.shape[-1])
        return values

    monkeypatch.setattr(Runner, "output", spy)
    prompts, sampling = [[token] * 64], GREEDY | {"max_tokens": 8}
    wanted, _ = replies_and_counts(model, sampling, prompts, devices=devices)
    found, counts = replies_and_counts(
        model, sampling, prompts, devices=devices, draft="mtp" if drafter == "mtp" else model
    )
    assert found == wanted and counts.drafted_tokens and (96 in widths) == phase


@pytest.mark.parametrize("draft", ["none", "auto"])
def test_a_marker_that_a_draft_foresees_still_gets_its_snapshot(tmp_path, draft, monkeypatch):
    prompt, script = some_tokens(40), [*range(10, 40), 99, *range(50, 70)]

    def scripted(ids, logits):
        logits[script[len(ids) - len(prompt)]] = 1e4
        return logits

    monkeypatch.setattr(Lookup, "chance", lambda *_: 0.99)
    monkeypatch.setattr(Lookup, "guesses", lambda _, tokens, count: (prompt + script)[len(tokens) :][:count])
    monkeypatch.setattr(generation.Generation, "markers", Markers(others={99}))
    with seamline.load(write_tiny(tmp_path / "a.gguf", HYBRID, quieten), draft=draft) as llm:
        llm.generate(prompt, max_tokens=len(script), temperature=0, logits_processor=scripted)
        assert (batcher_of(llm).counts().accepted_tokens > 30) == (draft == "auto")
        assert llm.generate([*prompt, *script[:30], 7, 7], max_tokens=1).cached_tokens == 70


def test_on_sim_the_draft_lies_with_the_head_and_replies_match_the_reference(models):
    options = {"devices": "sim", "parallel": 2, "override_tensor": "blk.2.ffn_up=CPU"}
    with seamline.load(models["full"], draft=models["blurred"], **options) as llm:
        clients = [Client(llm, prompt, 0, temperature=0, max_tokens=12) for prompt in PROMPTS[:2]]
        assert all(client.wait() for client in clients) and batcher_of(llm).counts().accepted_tokens
        assert llm.memory() == planned_memory(llm.plan)
        assert {node["device"] for node in llm.plan.why(r"^draft\.")} == {"sim:0"}
    assert_matches_reference(models["full"], PROMPTS[:2], clients)


def test_the_plan_counts_the_draft_model_and_fitting_makes_room_for_it(models):
    model = models["full"]
    alone, both = (planned_memory(seamline.plan(model, draft=draft))["cpu"] for draft in (None, model))
    assert (both["weights"], both["cache"]) == (2 * alone["weights"], 2 * alone["cache"])
    assert planned_memory(seamline.plan(model, draft="lookup"))["cpu"] == alone
    enough = f"cpu@{sum(alone.values()) // 1024 + 1}KiB"
    assert seamline.plan(model, devices=enough, batch=512).fits
    assert not seamline.plan(model, devices=enough, batch=512, draft=model).fits
    card = f"sim@{sum(planned_memory(seamline.plan(model, devices='sim'))['sim:0'].values()) // 1024 + 1}KiB"
    plan = seamline.plan(model, devices=card, draft=model)
    assert plan.fits and any("no more room" in choice for choice in plan.choices)
    assert {node["device"] for node in plan.why(r"^draft\.")} == {"cpu"}, "its short steps would not repay streaming"


def test_the_commands_take_a_draft(models, capsys, tmp_path):
    def out(*arguments):
        assert execute([str(argument) for argument in arguments]) == 0
        return capsys.readouterr().out

    run = ("run", models["full"], "--raw", "-p", "Hello", "--temp", "0", "-n", "30")
    assert out(*run, "--draft", models["blurred"], "--draft-tokens", 3) == out(*run, "--draft", "lookup") == out(*run)
    plan = ("plan", models["full"], "--draft", models["blurred"])
    assert "draft decode" in json.loads(out(*plan, "--json"))["phases"]
    assert "draft decode" in out(*plan, "--html", tmp_path / "plan.html").lower()
    for command in (["bench"], ["perplexity", "-f", __file__]):
        assert execute([*command, str(models["full"]), "--draft", "lookup"]) != 0
        assert "Drop --draft" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft": "16"}, "length is draft_tokens"),
        ({"draft_tokens": 4}, "needs something to draft with"),
        ({"draft": "lookup", "draft_tokens": 16}, "from 1 to 15"),
        ({"draft": "lookup", "batch": 1}, "no room to check a draft"),
        ({"draft": "absent.gguf"}, "absent.gguf"),
    ],
)
def test_a_bad_draft_option_is_refused(models, options, message):
    with pytest.raises(seamline.SeamlineError, match=message):
        seamline.load(models["full"], **options)


def test_a_draft_model_with_another_vocabulary_is_refused(models, tmp_path):
    path = write_tiny(tmp_path / "other.gguf", replace(LLAMA, layers=1))
    tokens = GGUFReader(path, "r+").fields["tokenizer.ggml.tokens"]
    first, second = (tokens.parts[tokens.data[token]] for token in (70, 71))
    first[0], second[0] = second[0], first[0]
    with pytest.raises(seamline.OptionError, match="another vocabulary: its token 70"):
        seamline.plan(models["full"], draft=path)
