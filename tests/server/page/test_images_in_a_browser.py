"""Images on the page, in Chromium, against a tiny model that sees, one that does not, and an embedder."""

import base64
import io
import json
import shutil

import pytest
from browser_support import chromium
from PIL import Image
from playwright.sync_api import expect
from server_support import CHAT, PATIENCE, started, until
from tiny_embedders import embedder
from tiny_towers import image_part, noise, seeing_checkpoint

pytestmark = pytest.mark.programs
expect.set_options(timeout=1000 * PATIENCE)

SMALL, OTHER = (image_part(noise(30, 20, seed))["image_url"]["url"] for seed in (0, 1))
GIVE = """([kind, urls]) => {
    const transfer = new DataTransfer();
    for (const url of urls) {
        const bytes = Uint8Array.from(atob(url.split(",")[1]), character => character.charCodeAt(0));
        transfer.items.add(new File([bytes], "a.png", { type: "image/png" }));
    }
    const options = { bubbles: true, cancelable: true, clipboardData: transfer, dataTransfer: transfer };
    const event = kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options);
    document.getElementById("prompt").dispatchEvent(event);
}"""
STORED = """() => new Promise(resolve => {
    indexedDB.open("seamline").onsuccess = ({ target }) => {
        const counting = target.result.transaction("images").objectStore("images").count();
        counting.onsuccess = () => resolve(counting.result);
    };
})"""


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(seeing_checkpoint("gemma3"), folder / "eyes")
    shutil.copytree(embedder("bert"), folder / "vectors")
    shutil.copy(tiny, folder / "text.gguf")
    flags = ("--vision", "-t", 1, "-n", 4, "--ignore-eos", "--strict")
    with started("--models-dir", folder, *flags) as running, chromium() as browser:
        yield running, browser


@pytest.fixture
def page(models):
    server, browser = models
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(server.url)
        page.get_by_label("Model").select_option("eyes")
        yield page
    assert faults == []


def sent(page, action):
    """The contents of the user's messages, once the reply has ended."""
    with page.expect_request(f"**{CHAT}") as request:
        action()
    expect(page.locator("#send")).to_have_text("Send")
    return [message["content"] for message in request.value.post_data_json["messages"][::2]]


def say(page, text):
    page.fill("#prompt", text)
    return sent(page, lambda: page.press("#prompt", "Enter"))


def parts(url, text):
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]


def test_an_image_stays_with_its_message_until_the_conversation_goes(page):
    page.evaluate(GIVE, ["drop", [OTHER]])
    page.evaluate(GIVE, ["paste", [SMALL]])
    expect(page.locator("#attachments canvas")).to_have_count(2)
    page.get_by_label("Remove image 1").click()
    assert say(page, "What?") == [parts(SMALL, "What?")]
    expect(page.locator("#error")).to_be_hidden()
    until(lambda: page.evaluate(STORED) == 1)
    page.reload()
    expect(page.locator(".user canvas")).to_have_js_property("width", 30)
    assert sent(page, page.get_by_role("button", name="Retry").click) == [parts(SMALL, "What?")]
    assert say(page, "And?") == [parts(SMALL, "What?"), "And?"]
    assert "base64" not in page.evaluate("JSON.stringify(localStorage)")
    page.get_by_label("Delete What?").click()
    until(lambda: page.evaluate(STORED) == 0)


def test_a_large_image_is_made_smaller_and_needs_no_text(page, tmp_path):
    Image.new("RGBA", (4096, 64)).save(tmp_path / "clear.png")
    page.set_input_files("#chooser", tmp_path / "clear.png")
    ((part,),) = say(page, "")
    picture = Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))
    assert picture.size == (2048, 32) and picture.getpixel((0, 0)) == (255, 255, 255)
    expect(page.locator("#conversations")).to_contain_text("An image")


def test_what_the_storage_refuses_goes_on_and_can_be_downloaded(page):
    full = "() => { throw new DOMException('', 'QuotaExceededError'); }"
    page.evaluate(f"() => void (IDBObjectStore.prototype.put = Storage.prototype.setItem = {full})")
    page.evaluate(GIVE, ["paste", [SMALL]])
    say(page, "What?")
    assert say(page, "And?") == [parts(SMALL, "What?"), "And?"]
    with page.expect_download() as download:
        page.click("#rescue")
    assert json.loads(download.value.path().read_text())[0]["messages"][0]["images"] == [SMALL]


def test_the_page_says_what_cannot_be_seen(page):
    page.evaluate(GIVE, ["drop", ["data:,AAAA", SMALL]])
    expect(page.locator("#error")).to_contain_text("a.png is not a picture")
    page.get_by_label("Model").select_option("text")
    say(page, "What?")
    expect(page.locator("#error")).to_be_visible()
    expect(page.locator("#attachments canvas")).to_have_count(1)
    expect(page.locator("#prompt")).to_have_value("What?")
    page.evaluate(GIVE, ["paste", [OTHER]])
    expect(page.locator("#error")).to_contain_text("text cannot see images")
    page.get_by_label("Model").select_option("vectors")
    page.click("#plan-tab")
    expect(page.locator("#planned")).to_contain_text("fits")
    page.click("#chat-tab")
    expect(page.locator("#no-chat")).to_contain_text("/v1/embeddings")
