"""The wire and the handshake, with each rank as a thread of this process."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count
from unittest.mock import Mock

import numpy as np
import pytest
import torch.distributed as dist
from launching import PATIENCE
from safetensors.numpy import save_file
from tiny_gguf import write_tiny

from seamline import DeviceError, DoesNotFitError, ModelFileError, OptionError, SeamlineError
from seamline.backends.remote import mesh as mesh_module
from seamline.backends.remote import rendezvous
from seamline.backends.remote.launch import Launch
from seamline.engine import loading
from seamline.engine.cluster import identity, ranks
from seamline.engine.session import Session
from seamline.formats import open_model
from seamline.options import Options
from seamline.scheduler.rank_runner import FrontRunner, RankRunner


@pytest.fixture
def on_ranks(monkeypatch):
    """Runs each job as a rank, given its launch. Gives what each returned or raised."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setattr(mesh_module, "_LAST_WORDS_SECONDS", PATIENCE)  # every rank here lives to say them
    store = dist.HashStore()
    monkeypatch.setattr(
        rendezvous, "meet", lambda at: (store, rendezvous.gloo_group(store, at.rank, at.size, PATIENCE))
    )

    def run(*jobs, timeout=PATIENCE):
        with ThreadPoolExecutor(len(jobs)) as pool:
            futures = [pool.submit(job, Launch(rank, len(jobs), timeout=timeout)) for rank, job in enumerate(jobs)]
        assert not [thread for thread in threading.enumerate() if thread.name == "seamline-mesh"]
        return [future.exception() or future.result() for future in futures]

    return run


def test_messages_of_every_length_arrive_whole_and_in_order(on_ranks):
    texts = ["é" * 3000, *("x" * length for length in range(460, 490))]

    def sender(launch):
        with ranks.joined(launch) as mesh:
            mesh.receive(1, "ready")
            for number, text in enumerate(texts):
                mesh.send(1, {"kind": "text", "text": text}, np.full(number, number, np.uint8))
        mesh.close()

    def receiver(launch):
        with ranks.joined(launch) as mesh:
            mesh.open_inbox(0, list(np.zeros((len(texts), 64), np.uint8)))
            mesh.send(0, {"kind": "ready"})
            letters = [mesh.receive(0, "text") for _ in texts]
        mesh.close()
        return [(letter.message["text"], letter.payload.tolist()) for letter in letters]

    assert on_ranks(sender, receiver) == [None, [(text, [number] * number) for number, text in enumerate(texts)]]


def test_a_rank_that_answers_but_is_stuck_in_its_work_is_named(on_ranks, monkeypatch):
    monkeypatch.setattr(mesh_module, "PATIENCE", 1 / PATIENCE)
    noticed = threading.Event()

    def waiting(launch):
        try:
            with ranks.joined(launch) as mesh, mesh.shared_fate():
                mesh.receive(1, "values")
        finally:
            noticed.set()

    def stuck(launch):
        with ranks.joined(launch) as mesh, mesh.shared_fate():
            noticed.wait(PATIENCE)
            mesh.progressed()

    for error in on_ranks(waiting, stuck, waiting):
        assert isinstance(error, DeviceError)
        assert str(error).startswith("rank 1 has been stuck for 1")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("version", "rank 1 runs Seamline 9.9, and rank 0 runs"),
        ("absent", "absent.gguf does not exist"),
        ("command", "one only plans"),
        ("passes", "compiles differently"),
    ],
)
def test_ranks_that_differ_all_refuse(on_ranks, monkeypatch, tmp_path, fault, message):
    model, options, role = (
        write_tiny(tmp_path / "tiny.gguf"),
        Options(devices="reference", context=32),
        threading.local(),
    )
    for name, function in (("version", identity.version), ("passes", identity.part_digest)):
        if fault == name:
            monkeypatch.setattr(
                ranks, function.__name__, lambda *given, real=function: "9.9" if role.rank else real(*given)
            )

    def front(launch):
        role.rank = 0
        with ranks.joined(launch) as mesh:
            ranks.plan_over_ranks(mesh, loading.describe(model, options, download=True), loading=True)
            mesh.receive(1, "loaded")

    def other(launch):
        role.rank = 1
        own = tmp_path / "absent.gguf" if fault == "absent" else model
        loading.do_share(launch, own, options, loading=fault != "command")

    first, second = on_ranks(front, other)
    assert isinstance(first, SeamlineError) and type(first) is type(second)
    assert "rank 1" in str(first)
    assert message in str(first) and message in str(second)


def test_a_large_model_s_digest_covers_the_ends_and_middle_of_each_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "SAMPLED_BYTES", 1 << 16)

    def digest(share, **keywords):
        def edit(name, data):
            if name == "blk.2.ffn_up.weight" and share is not None:
                data.flat[int(share * (data.size - 1))] += 1

        return identity.model_digest(open_model(write_tiny(tmp_path / f"{share}.gguf", edit=edit)), **keywords)

    assert len({digest(share, with_weights=True) for share in (None, 0, 0.5, 1)}) == 4
    assert digest(0.1, with_weights=False) == digest(0.2, with_weights=False)


HALVES = Options(devices="reference", context=32, tensor_split="1,1")


def with_session(model, use):
    """Rank 0's job."""

    def front(launch):
        with ranks.joined(launch) as mesh:
            described = loading.describe(model, HALVES, download=True)
            session = Session(described, ranks.plan_over_ranks(mesh, described, loading=True))
        with closing(session.loaded):
            return use(session)

    return front


def sharing(model):
    return lambda launch: loading.do_share(launch, model, HALVES, loading=True)


def test_a_hole_that_the_digest_passes_over_is_found_in_the_rank_s_own_weights(on_ranks, monkeypatch, tmp_path):
    monkeypatch.setattr(identity, "SAMPLED_BYTES", 1 << 16)

    def hole(name, data):
        if name == "blk.2.ffn_up.weight":
            data[30] = 0

    whole, holed = write_tiny(tmp_path / "whole.gguf"), write_tiny(tmp_path / "holed.gguf", edit=hole)
    assert len({identity.model_digest(open_model(path), with_weights=True) for path in (whole, holed)}) == 1
    for error in on_ranks(with_session(whole, bool), sharing(holed)):
        assert isinstance(error, ModelFileError)
        assert str(error).startswith("rank 1 has another model than rank 0: blk.2.ffn_up.weight differs")


def test_a_mask_of_a_type_that_cannot_be_read_does_not_stop_the_digest(tmp_path):
    def digest(weight):
        (folder := tmp_path / str(weight)).mkdir()
        (folder / "config.json").write_text('{"model_type": "gpt2"}')
        tensors = {"h.0.attn.bias": np.ones((4, 4), bool), "wte.weight": np.full((4, 4), weight, np.float32)}
        save_file(tensors, folder / "model.safetensors")
        return identity.model_digest(open_model(folder), with_weights=True)

    assert digest(1) != digest(2)


def test_any_error_in_another_rank_s_step_is_a_device_error(on_ranks, monkeypatch, tmp_path):
    def out_of_memory(*_):
        raise DoesNotFitError("the card is full")

    monkeypatch.setattr(RankRunner, "run", out_of_memory)
    model = write_tiny(tmp_path / "tiny.gguf")
    error, _ = on_ranks(with_session(model, lambda session: session.extend(0, [1, 2])), sharing(model))
    assert repr(error) == "DeviceError('rank 1: the card is full')"  # which a server answers with 503


def test_ctrl_c_just_before_a_step_s_end_does_not_give_its_values_to_the_next(on_ranks, monkeypatch, tmp_path):
    end, calls = FrontRunner._end, count()

    def interrupted_once(*given):
        if not next(calls):
            raise KeyboardInterrupt
        end(*given)

    def use(session):
        with pytest.raises(KeyboardInterrupt):
            session.extend(0, [1, 2])
        session.cache.release(0)
        return session.extend(0, [3, 4]).tolist()

    monkeypatch.setattr(FrontRunner, "_end", interrupted_once)
    model = write_tiny(tmp_path / "tiny.gguf")
    with closing((alone := loading.open_session(model, Options(devices="reference", context=32))).loaded):
        assert on_ranks(with_session(model, use), sharing(model)) == [alone.extend(0, [3, 4]).tolist(), None]


def test_a_second_model_is_refused_while_the_ranks_hold_one(on_ranks, tmp_path):
    def load_again(session):
        with ranks.joined(session.plan.mesh.launch):
            pass

    model = write_tiny(tmp_path / "tiny.gguf")
    error, other = on_ranks(with_session(model, load_again), sharing(model))
    assert isinstance(error, OptionError) and "one at a time" in str(error)
    assert other is None


def test_a_send_that_gloo_never_ends_does_not_hold_up_the_close():
    cut, released = threading.Event(), threading.Event()

    def lost(timeout):
        if timeout != rendezvous.FOREVER:  # `break_off`
            cut.set()
        cut.wait()
        raise RuntimeError

    group = Mock(size=lambda: 2, rank=lambda: 0)
    group.send.return_value.wait, group.recv.return_value.wait = lambda _: released.wait(), lost
    mesh = mesh_module.Mesh(Launch(0, 2, timeout=PATIENCE), None, group)
    mesh.fail(DeviceError("rank 1 has died"))
    (closer := threading.Thread(target=mesh.close)).start()
    closer.join(PATIENCE / 10)
    closed = not closer.is_alive()
    released.set()
    for thread in (closer, *mesh._senders):
        thread.join()
    assert closed
