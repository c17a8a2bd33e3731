"""The folder and its files."""

import hashlib
import os
import shutil
import stat
import struct
import time
import zlib

from hypothesis import given
from hypothesis import strategies as st

from seamline.engine.prompt_cache.chain import Chain
from seamline.engine.prompt_cache.store import Store, entry_name
from seamline.formats.atomic import hold

BLOCK, SECOND = 4096, 10**9
PAYLOAD = memoryview(b"pages")
STORED = b"SEAMLINE\1\0\0\0" + bytes.fromhex("f2bd982c") + b"\5\0\0\0\0\0\0\0pages"


def name(chain, length=32):
    return entry_name(bytes([chain]) * 16, length, "kv")


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def test_format_1_is_as_documented(tmp_path):
    """Users have such files. Another format needs another number."""
    chain = Chain(bytes(32), range(40))
    first = hashlib.sha256(bytes(32) + struct.pack("<32I", *range(32))).digest()
    second = hashlib.sha256(first + struct.pack("<8I", *range(32, 40))).hexdigest()[:32]
    assert [chain.name(None, 32), chain.name(512, 40), chain.name("state", 40)] == [
        f"{first.hex()[:32]}-32-kv.seamline",
        f"{second}-40-kv512.seamline",
        f"{second}-40-state.seamline",
    ]
    assert STORED[12:16] == zlib.crc32(name(1).encode() + b"pages").to_bytes(4, "little")
    Store(tmp_path, BLOCK).write(name(1), PAYLOAD, SECOND)
    assert (tmp_path / name(1)).read_bytes() == STORED
    assert Store(tmp_path, BLOCK).read(name(1), found := memoryview(bytearray(5))) and found == PAYLOAD


@given(start=st.integers(0, len(STORED)), count=st.integers(0, 30), new=st.binary(max_size=9))
def test_no_other_bytes_are_read_as_an_entry(tmp_path_factory, start, count, new):
    folder, data = tmp_path_factory.getbasetemp(), STORED[:start] + new + STORED[start + count :]
    (folder / name(1)).write_bytes(data)
    assert Store(folder, BLOCK).read(name(1), memoryview(bytearray(5))) == (data == STORED)


def test_only_the_owner_may_look_and_the_folder_may_be_deleted_at_any_time(tmp_path):
    store = Store(folder := tmp_path / "deep" / "prefixes", 9 * BLOCK)
    for _ in range(2):
        store.write(name(1), PAYLOAD, SECOND)
        assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / name(1))] == [0o700, 0o600]
        shutil.rmtree(folder)


def test_a_strangers_entry_a_link_a_pipe_and_a_folder_are_misses(tmp_path, monkeypatch):
    store, found = Store(tmp_path, 9 * BLOCK), memoryview(bytearray(5))
    (tmp_path / "notes").write_bytes(STORED)
    (tmp_path / name(1)).symlink_to("notes")
    os.mkfifo(tmp_path / name(2))
    (tmp_path / name(3)).mkdir()
    store.write(name(4), PAYLOAD, SECOND)
    assert [store.read(name(each), found) for each in (1, 2, 3, 4)] == [False, False, False, True]
    fstat = os.fstat
    monkeypatch.setattr(os, "fstat", lambda file: os.stat_result([*fstat(file)[:4], 54321, *fstat(file)[5:]]))
    assert not store.read(name(4), found) and len(names_in(tmp_path)) == 5


def test_trimming_takes_leftovers_and_entries_and_nothing_else(tmp_path):
    others = {"notes.txt", "model.seamline", "download.partial", name(1) + ".bak", "seamline-living.partial"}
    for each in (*others, "seamline-killed.partial", name(1)):
        (tmp_path / each).write_bytes(bytes(2 * BLOCK))
    with (tmp_path / "seamline-living.partial").open("rb") as file:
        hold(file)
        Store(tmp_path, BLOCK).trim()
    assert names_in(tmp_path) == others


def test_what_a_wrong_clock_has_dated_does_not_block_the_folder(tmp_path):
    store = Store(tmp_path, BLOCK)
    store.write(name(1), PAYLOAD, time.time_ns() + 10**6 * SECOND)
    store.write(name(2), PAYLOAD, time.time_ns())
    assert names_in(tmp_path) == {name(2)}


def test_a_chain_that_exceeds_the_limit_keeps_its_head(tmp_path):
    store = Store(tmp_path, 3 * BLOCK)
    for length in (160, 32, 64, 96, 128):
        store.write(name(1, length), PAYLOAD, SECOND)
    assert names_in(tmp_path) == {name(1, length) for length in (32, 64, 96)}


@given(uses=st.lists(st.tuples(st.integers(0, 1), st.integers(0, 3), st.integers(1, 6)), max_size=12))
def test_two_writers_leave_the_latest_within_the_limit_and_no_tail_without_its_head(tmp_path_factory, uses):
    folder, latest = tmp_path_factory.mktemp("shared"), {}
    stores = [Store(folder, 7 * BLOCK) for _ in range(2)]
    for second, (writer, chain, pages) in enumerate(uses, 1):
        for length in range(1, pages + 1):
            stores[writer].write(name(chain, length), PAYLOAD, second * SECOND)
            latest[name(chain, length)] = -second, length
        stores[writer].trim()
        assert names_in(folder) == set(sorted(latest, key=latest.get)[:7])
