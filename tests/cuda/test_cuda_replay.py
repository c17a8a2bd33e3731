"""Capture, replay and transfers: against the double, and on a card where there is one."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pretend_cuda
import pytest
import torch
from tiny_gguf import EXPERTS, LLAMA, planned_memory, relative_error, some_tokens, write_tiny

import seamline
from seamline.backends.cuda import transfers
from seamline.cli.main import execute
from seamline.engine.session import Feed

ONE_LAYER = replace(LLAMA, layers=1, vocab=260)
on_the_double = pytest.mark.interpreter


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    shapes = {"one": ONE_LAYER, "three": LLAMA, "experts": replace(EXPERTS, layers=2)}
    return {name: write_tiny(tmp_path_factory.mktemp(name) / "model.gguf", shape) for name, shape in shapes.items()}


def conversation(llm, decoded):
    """A prompt, a reply, a rewind into that reply, a second prompt and more of a reply."""
    session, tokens = llm._session, some_tokens(20 + decoded)
    logits = [session.extend(0, tokens[:20]).copy()]
    logits += [session.extend(0, [token]).copy() for token in tokens[20:]]
    session.cache.keep_prefix(0, tokens[: 20 + decoded // 2])
    logits.append(session.extend(0, some_tokens(19, seed=1)).copy())
    return np.array([*logits, *(session.extend(0, [token]).copy() for token in tokens[:2])])


def conversation_with(model, decoded, **options):
    with seamline.load(model, **options) as llm:
        return conversation(llm, decoded)


@pytest.mark.parametrize("decoded", [16, pytest.param(300, marks=pytest.mark.slow)])
def test_replay_equals_eager_at_every_length(models, any_cuda, decoded):
    options = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}
    replayed = conversation_with(models["one"], decoded, devices="cuda:0", **options)
    if any_cuda:  # one graph for decode, and one for the bucket of both prompts
        assert (len(any_cuda.graphs), any_cuda.replays) == (2, decoded + 2)
    eager = conversation_with(models["one"], decoded, devices="cuda:0", cuda_graphs=False, **options)
    assert not any_cuda or len(any_cuda.graphs) == 2
    assert np.array_equal(replayed, eager)
    assert relative_error(replayed, conversation_with(models["one"], decoded, devices="reference", **options)) < 1e-2


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("three", {"gpu_layers": 2}),
        ("three", {"kv_offload": False}),
        ("one", {"flash_attn": "off"}),
        ("experts", {}),
        ("experts", {"cpu_moe": 1}),
    ],
)
@pytest.mark.slow
def test_splits_replay_with_the_host_between_them(models, any_cuda, model, options):
    replayed = conversation_with(models[model], 2, devices="cuda:0", **options)
    assert not any_cuda or any_cuda.replays >= 4
    assert relative_error(replayed, conversation_with(models[model], 2, devices="reference")) < 5e-3


@on_the_double
def test_a_warm_step_launches_allocates_and_captures_nothing(models, cuda):
    with seamline.load(models["one"], devices="cuda:0") as llm:
        llm._session.extend(0, [1])
        before = (cuda.eager_launches, cuda.allocations, len(cuda.graphs))
        llm._session.extend(0, [2])
        assert (cuda.eager_launches, cuda.allocations, len(cuda.graphs), cuda.replays) == (*before, 1)


def test_one_graph_serves_every_number_of_sequences_in_its_bucket(models, any_cuda):
    def steps(devices):
        with seamline.load(models["one"], devices=devices, parallel=8) as llm:
            feeds = [[Feed(s, [7 * s + count]) for s in range(count)] for count in (4, 3, 8, 5, 1, 7)]
            return np.concatenate([llm._session.step(each, range(len(each))).copy() for each in feeds])

    assert relative_error(steps("cuda:0"), steps("reference")) < 5e-3
    assert not any_cuda or (len(any_cuda.graphs), any_cuda.replays) == (3, 3)


@pytest.mark.parametrize("types", [("f16", "f32"), ("q8_0", "q4_0")], ids="-".join)
def test_a_branch_copies_its_page_between_the_replays_that_write_and_read_it(models, any_cuda, types):
    def branches(devices):
        options = dict(zip(("cache_type_k", "cache_type_v"), types, strict=True))
        with seamline.load(models["one"], devices=devices, parallel=2, context=128, **options) as llm:
            session, tokens = llm._session, some_tokens(8)
            for part in (tokens[:4], tokens[4:]):  # nothing waits for these
                session.submit([Feed(0, part)], [])
            assert session.cache.resume(1, [*tokens[:7], 257]) == 7
            return session.step([Feed(1, [257, 258]), Feed(0, [259])], range(3)).copy()

    assert relative_error(branches("cuda:0"), branches("reference")) < 1e-2
    assert not any_cuda or any_cuda.replays == 2


@on_the_double
def test_batches_of_a_prompt_overlap_on_several_cards(models, cuda):
    tokens = some_tokens(4 * 8)
    with seamline.load(models["three"], devices="reference") as llm:
        wanted = llm.logits([*tokens, 5, 6])
    with seamline.load(models["three"], devices="cuda:0,cuda:1,cuda:2", tensor_split=[1, 1, 2], batch=8) as llm:
        assert llm.memory() == planned_memory(llm.plan)
        waits = cuda.host_waits
        for start in (0, 8, 16):
            llm._session.step([Feed(0, tokens[start : start + 8])], [])
        assert cuda.host_waits == waits
        logits = [llm._session.extend(0, part).copy() for part in (tokens[24:], [5], [6])]
    assert relative_error(np.array(logits), wanted[-3:]) < 5e-3
    assert sorted(graph.stream.index for graph in cuda.graphs) == [0, 0, 1, 1, 2, 2]


@on_the_double
def test_the_ring_never_overwrites_a_copy_that_has_not_happened(cuda, monkeypatch):
    monkeypatch.setattr(transfers, "PIECE_BYTES", 1024)
    first, second = (pretend_cuda.PretendHardware(cuda, index) for index in (0, 1))
    rings, rng = [transfers.Transfers(hardware, 4096) for hardware in (first, second)], np.random.default_rng(0)
    sent = [rng.integers(0, 256, size, np.uint8) for size in rng.integers(1, 3000, 200)]
    on_first, on_second = ([card.zeros(len(values)) for values in sent] for card in (first, second))
    for values, near, far in zip(sent, on_first, on_second, strict=True):
        rings[0].send(near, values)
        rings[1].relay(far, first, near)
    assert all(np.array_equal(rings[1].fetch(far), values) for far, values in zip(on_second, sent, strict=True))


@on_the_double
@pytest.mark.parametrize("fault", ["driver", "allocation", "host read"])
def test_a_failed_capture_warns_once_and_launches_eagerly(models, cuda, fault):
    known = torch.zeros(1)
    cuda.captures_fail = fault == "driver"
    cuda.before_launch = {"driver": list, "allocation": lambda: torch.empty(1), "host read": known.tolist}[fault]
    with pytest.warns(seamline.SeamlineWarning, match="cannot capture CUDA graphs .*during capture") as caught:
        logits = conversation_with(models["one"], 2, devices="cuda:0")
    assert (len(caught), cuda.replays) == (1, 0)
    assert relative_error(logits, conversation_with(models["one"], 2, devices="reference")) < 5e-3


@on_the_double
def test_the_flag_turns_graphs_off(models, cuda):
    command = ["run", str(models["one"]), "--devices", "cuda:0", "--raw", "-p", "hi", "-n", "2"]
    assert (execute([*command, "--no-cuda-graphs"]), cuda.graphs) == (0, [])
    assert execute(command) == 0
    assert cuda.graphs


@on_the_double
def test_running_out_of_memory_frees_everything_and_reports_the_plan(models, cuda, monkeypatch):
    made, zeros = [], pretend_cuda.PretendHardware.zeros

    def watched(hardware, nbytes):
        made.append(weakref.ref((tensor := zeros(hardware, nbytes)).untyped_storage()))
        return tensor

    monkeypatch.setattr(pretend_cuda.PretendHardware, "zeros", watched)
    cuda.free = 1 << 20
    with pytest.raises(seamline.DoesNotFitError, match=r"(?s)cuda:0 is out of memory.*The plan was for .* on cuda:0"):
        seamline.load(models["three"], devices="cuda:0")
    assert made
    assert not any(reference() for reference in made)


@pytest.mark.gpu
def test_torch_holds_what_was_planned_and_nothing_after_closing(models):
    def requested():
        gc.collect()
        return torch.cuda.memory_stats(0).get("requested_bytes.all.current", 0)

    torch.cuda.init()
    before = requested()
    with seamline.load(models["three"], devices="cuda:0") as llm:
        planned = sum(planned_memory(llm.plan)["cuda:0"].values())
        assert requested() - before == planned
        conversation(llm, 2)
        assert requested() - before - planned < 4096  # capturing keeps a random seed on the card
    assert requested() - before < 4096


def test_closing_gives_the_memory_back_even_to_a_model_that_is_still_referenced(models, card):
    llm = seamline.load(models["one"], devices=card)
    llm.logits([1, 2])
    assert llm.memory() == planned_memory(llm.plan)
    storages = [weakref.ref(b.on_card.untyped_storage()) for b in llm.plan.trial.devices[card].buffers]
    runners = dict(llm._session.loaded.runners)
    llm.close()
    gc.collect()
    assert runners
    assert [reference() for reference in storages] == [None] * 4
