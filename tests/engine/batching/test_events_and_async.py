import asyncio
import threading
from functools import partial

import pytest
from scripted_model import write_scripted
from text_support import user

import seamline
from seamline import Reply, TextDelta, ThinkingDelta, ToolCall, ToolCallDelta

pytestmark = pytest.mark.filterwarnings("ignore:the context of")

TOOLS = {"tools": [{"type": "function", "function": {"name": "weather"}}], "temperature": 0}
ENDLESS = {"ignore_eos": True, "logit_bias": {64: 100}}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    model, tokenizer = write_scripted(tmp_path_factory.mktemp("scripted"))
    with seamline.load(model, tokenizer=tokenizer, threads=1, context=512) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def llm(tiny, template):
    with seamline.load(tiny, chat_template_file=template, threads=1, parallel=4, context=100_000) as loaded:
        yield loaded


async def listed(stream):
    return [item async for item in stream]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


@pytest.mark.parametrize("is_async", [False, True])
def test_events_join_to_the_reply_that_ends_them(scripted, is_async):
    stream = (scripted.astream_events if is_async else scripted.stream_events)(user("?"), **TOOLS)
    *events, reply = asyncio.run(listed(stream)) if is_async else stream

    def of(kind):
        return [event for event in events if isinstance(event, kind)]

    assert list(dict.fromkeys(map(type, events))) == [ThinkingDelta, TextDelta, ToolCallDelta, ToolCall]
    assert "".join(each.text for each in of(ThinkingDelta)) == reply.reasoning_content == "Two cities."
    assert "".join(each.text for each in of(TextDelta)) == reply.text == "I will look."
    assert [call.arguments for call in of(ToolCall)] == ['{"city": "Oslo"}', '{"city": "Tromsø"}']
    assert ([call.to_dict() for call in of(ToolCall)], reply.finish_reason) == (reply.tool_calls, "tool_calls")
    for call in of(ToolCall):
        before = [each for each in events[: events.index(call)] if getattr(each, "id", None) == call.id]
        assert "".join(each.arguments for each in before) == call.arguments


def test_a_call_that_is_cut_off_never_becomes_whole(scripted):
    *events, reply = scripted.stream_events(user("?"), stop='lo"', **TOOLS)
    assert {ToolCallDelta, ToolCall} & set(map(type, events)) == {ToolCallDelta}
    assert (reply.tool_calls, reply.finish_reason) == ([], "stop")


def test_thinking_is_apart_without_any_keyword_and_a_plain_prompt_has_none(scripted):
    *_, reply = scripted.stream_events(user("?"), temperature=0, stop="\n")
    assert reply.message == {"role": "assistant", "content": "I will look.", "reasoning_content": "Two cities."}
    assert list(map(type, scripted.stream_events(":", temperature=0, max_tokens=2))) == [TextDelta, TextDelta, Reply]


def test_async_forms_give_what_the_others_do(llm):
    keywords = {"seed": 1, "max_tokens": 40, "ignore_eos": True}
    expected = llm.chat(user("a"), logprobs=True, **keywords)
    reply = asyncio.run(llm.achat(user("a"), logprobs=True, **keywords))
    assert (reply.text, reply.logprobs) == (expected.text, expected.logprobs)
    assert "".join(asyncio.run(listed(llm.astream(user("a"), **keywords)))) == expected.text
    with pytest.raises(seamline.OptionError, match="temperature"):
        asyncio.run(llm.achat(user("a"), temperature=-1))


def test_gathered_calls_share_steps_hold_no_threads_and_end_when_cancelled(llm):
    counts = llm._batcher.counts

    async def main():
        calls = asyncio.gather(*(llm.achat(user(str(n)), **ENDLESS) for n in range(50)), return_exceptions=True)
        await until(lambda: (counts().running, counts().waiting) == (4, 46))
        await asyncio.get_running_loop().shutdown_default_executor()  # which waits for any thread that is held
        calls.cancel()
        await until(lambda: not (counts().running or counts().waiting))

    asyncio.run(main())


@pytest.mark.parametrize("method", ["astream", "astream_events"])
def test_a_dropped_stream_ends_its_request(llm, method):
    async def main():
        async for _ in getattr(llm, method)("a", **ENDLESS):
            assert llm._batcher.counts().running == 1
            break
        await until(lambda: not (llm._batcher.counts().running or llm._batcher.counts().waiting))

    asyncio.run(main())


def test_templates_and_grammars_are_prepared_outside_the_loop(llm, monkeypatch):
    threads = []

    def watched(original, *arguments):
        threads.append(threading.current_thread())
        return original(*arguments)

    for owner, name in ((llm, "_answer"), (llm._batcher, "prepare")):
        monkeypatch.setattr(owner, name, partial(watched, getattr(owner, name)))
    asyncio.run(llm.achat(user("a"), json_schema={"const": 1}))
    asyncio.run(listed(llm.astream(user("a"), max_tokens=1)))
    assert len(threads) == 4 and threading.current_thread() not in threads


def test_closing_the_model_ends_those_who_wait(tiny, template):
    async def main(llm):
        waiting = [llm.achat(user("a"), **ENDLESS), listed(llm.astream("a", **ENDLESS))]
        calls = asyncio.gather(*waiting, return_exceptions=True)
        await until(lambda: llm._batcher.counts().running + llm._batcher.counts().waiting == 2)
        llm.close()
        return await calls

    errors = asyncio.run(main(seamline.load(tiny, chat_template_file=template, threads=1, context=100_000)))
    assert ["This model is closed" in str(error) for error in errors] == [True, True]


def test_a_stream_tells_how_far_its_prefill_is(tiny):
    seen = []
    with seamline.load(tiny, threads=1, batch=16) as llm:
        stream = llm.stream_events([1] * 40, logits_processor=lambda _, x: (seen.append(stream.prefill()), x)[1])
        assert stream.prefill() == (0, 40)
        next(stream)
        assert (seen[0], stream.prefill()) == ((32, 40), (40, 40))
