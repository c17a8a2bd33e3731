"""Images in each protocol. transformers counts the tokens, and `LLM.chat` has the reply."""

import numpy as np
import pytest
from server_support import CHAT, refusal, started, user
from tiny_towers import asking, image_part, noise, processed, processor_of, seeing_checkpoint

import seamline

PICTURE, QUESTION = noise(40, 30), "What is it?"
URL = image_part(PICTURE)["image_url"]["url"]
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}}
PART = {"type": "input_image", "image_url": URL, "detail": "auto"}
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"


@pytest.fixture(scope="module")
def seeing():
    with started(seeing_checkpoint("gemma3"), "--vision", "-t", 1, "--temp", 0, "-n", 8, "--strict") as running:
        yield running


def test_each_protocol_shows_the_model_the_same(seeing):
    folder = seeing_checkpoint("gemma3")
    count = processed(processor_of(folder), PICTURE, QUESTION)["input_ids"].shape[1]
    with seamline.load(folder, mmproj=True, threads=1) as llm:
        expected = llm.chat(asking(PICTURE, QUESTION), temperature=0, max_tokens=8, logprobs=True)
    assert seeing.http.get("/props").json()["modalities"]["vision"]

    chat = seeing.openai().chat.completions.create(model="any", messages=asking(PICTURE, QUESTION), logprobs=True)
    found = [token.logprob for token in chat.choices[0].logprobs.content]
    np.testing.assert_allclose(found, [token.logprob for token in expected.logprobs], atol=1e-6)
    assert chat.usage.prompt_tokens == count

    blocks, parts = user([BLOCK, {"type": "text", "text": QUESTION}]), user([PART, {"type": "text", "text": QUESTION}])
    message, response = seeing.ok(MESSAGES, messages=blocks), seeing.ok(RESPONSES, input=parts)
    assert message["content"][0]["text"] == response["output"][0]["content"][0]["text"] == expected.text
    assert message["usage"]["cache_read_input_tokens"] > 36  # the image's rows
    assert seeing.ok(f"{MESSAGES}/count_tokens", messages=blocks)["input_tokens"] == count
    assert seeing.ok(f"{RESPONSES}/input_tokens", input=parts)["input_tokens"] == count
    later = seeing.ok(RESPONSES, input="And?", previous_response_id=response["id"])
    assert later["usage"]["input_tokens_details"]["cached_tokens"] > 36
    assert QUESTION in seeing.ok("/apply-template", messages=asking(PICTURE, QUESTION))["prompt"]


def test_a_tools_result_may_have_an_image(seeing):
    def counts(blocks, parts):
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Here"}, *blocks]}
        items = [
            {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": [{"type": "text", "text": "Here"}, *parts]},
        ]
        message = seeing.ok(MESSAGES, messages=[*user("Look"), call, *user([result])], cache_prompt=False)
        response = seeing.ok(RESPONSES, input=[*user("Look"), *items])
        assert message["usage"]["input_tokens"] == response["usage"]["input_tokens"]
        return response["usage"]["input_tokens"]

    assert counts([BLOCK], [PART]) > counts([], []) + 36


def test_only_an_images_own_bytes_are_taken(seeing, tmp_path):
    PICTURE.save(file := tmp_path / "a.png")
    for url in (f"{seeing.url}/page/icon.svg", file.as_uri(), str(file), "data:image/png;base64,AA==", URL[:200]):
        for route, fields in (
            (CHAT, {"messages": user([{"type": "image_url", "image_url": {"url": url}}])}),
            (MESSAGES, {"messages": user([{"type": "image", "source": {"type": "url", "url": url}}])}),
            (RESPONSES, {"input": user([PART | {"image_url": url}])}),
        ):
            response = seeing.post(route, **fields)
            assert response.status_code == 400 and "image" in response.json()["error"]["message"]


def test_a_body_has_room_for_a_photograph(seeing):
    assert seeing.ok(CHAT, messages=asking(noise(1600, 1600)))["usage"]["prompt_tokens"] > 36
    assert "32 MiB" in refusal(seeing.post(CHAT, messages=user("a" * (32 << 20))))[2]


def test_a_model_without_a_projector_says_how_to_get_one(server):
    assert "--mmproj" in server.post(MESSAGES, messages=user([BLOCK])).json()["error"]["message"]
