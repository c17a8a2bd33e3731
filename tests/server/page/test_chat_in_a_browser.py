"""The page in Chromium, against a server of the scripted model. A message's last character chooses the reply."""

import json
import shutil
from pathlib import Path

import pytest
from browser_support import CONTRASTS, chromium
from playwright.sync_api import expect
from scripted_model import TEMPLATE, write_scripted
from server_support import CHAT, LONG_CONTEXT, PATIENCE, started, until

import seamline

pytestmark = pytest.mark.programs
slow = pytest.mark.slow
expect.set_options(timeout=1000 * PATIENCE)

CODE = f'print("<b>")  # {"long " * 40}\n'
HOSTILE = (
    '<script>document.title = "run"</script><img src=http://localhost:1/a onerror="document.title = 1">\n\n'
    "![b](http://localhost:1/b) [c](javascript:alert(1)) <style>*{display:none}</style>\n\n"
    '```"><img/src=x>\n</code><iframe src=/>\n```'
)
SCRIPTS = {
    "?": ["<think>", "Let me see.", "</think>\n", "Use **this**:\n\n```python\n", CODE, "```\n|a|\n|-:|\n|[1](https://a.b)|"],
    "$": [HOSTILE],
    "%": ["Second ", "answer."],
}  # fmt: skip
CUED = TEMPLATE + "{{ messages[-1].content[-1:] if messages[-1].content[-1:] in '?$%!' }}"
ENDLESS = {"logit_bias": {ord("a") - ord("!"): 1000}}
PREFIX = "seamline.conversation."
FORMAT_1 = {
    "format": 1,
    "id": "old",
    "updated": 1,
    "model": "gone",
    "settings": {"system": "Be brief.", "temperature": 0},
    "messages": [
        {"role": "user", "content": "An old question"},
        {"role": "assistant", "content": "An *old* reply", "reasoning_content": "Hm.", "finish_reason": "length"},
    ],
}
"""As the first release of the page stored it. Never edit this: add the next format beside it."""


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """The model, then its flags."""
    model, tokenizer = write_scripted(tmp_path_factory.mktemp("page"), SCRIPTS, CUED)
    return model, "--tokenizer", tokenizer, "-t", 1, "--temp", 0


@pytest.fixture(scope="module")
def server(scripted):
    with started(*scripted, *LONG_CONTEXT, "--strict") as running:
        yield running


@pytest.fixture
def visit(browser):
    """Opens tabs of one browser profile. They must ask no other origin, and throw nothing."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    strays = []

    def open_tab(server):
        page = context.new_page()
        page.on("request", lambda request: request.url.startswith(f"{server.url}/") or strays.append(request.url))
        page.on("pageerror", lambda error: strays.append(error.stack))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(server.url)
        return page

    yield open_tab
    context.close()
    assert strays == []


@pytest.fixture
def page(visit, server):
    page = visit(server)
    expect(page.get_by_label("Model")).to_have_value("scripted.gguf")
    return page


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def answered(page, action):
    """The request that the action sends, once its reply has ended."""
    with page.expect_request(f"**{CHAT}") as sent:
        action()
    expect(page.locator("#send")).to_have_text("Send")
    return sent.value.post_data_json


def say(page, text):
    page.fill("#prompt", text)
    return answered(page, lambda: page.press("#prompt", "Enter"))


def edit(page, index, text):
    page.get_by_role("button", name="Edit").nth(index).click()
    page.get_by_label("Edited message").fill(text)
    return answered(page, lambda: page.keyboard.press("Enter"))


def begin_endless(page):
    def bias(route):
        route.continue_(post_data=route.request.post_data_json | ENDLESS)

    page.route(f"**{CHAT}", bias, times=1)
    page.fill("#prompt", "Go on")
    press(page, "Send")
    expect(page.locator("[aria-busy=true]")).to_contain_text("aaa")


def stored(page):
    """The questions of each stored conversation."""
    entries = page.evaluate("Object.entries(localStorage)")
    conversations = [json.loads(text) for name, text in entries if name.startswith(PREFIX)]
    return sorted([message["content"] for message in each["messages"][::2]] for each in conversations)


def downloaded(page, name):
    with page.expect_download() as download:
        press(page, name)
    return Path(download.value.path()).read_text("utf-8")


def test_a_reply_has_markdown_folded_thinking_and_speeds_and_outlasts_a_reload(page):
    complaints = []
    page.on("console", lambda message: complaints.append(message.text))
    say(page, "How?")
    page.fill("#prompt", "A draft")
    for _ in range(2):
        expect(page.locator(".markdown td")).to_have_css("text-align", "right")
        expect(page.locator(".markdown strong")).to_have_text("this")
        expect(page.locator(".facts")).to_contain_text("7 tokens · ")
        expect(page.locator(".facts")).to_contain_text("tokens/s · prompt ")
        expect(page.get_by_text("Let me see.")).to_be_hidden()
        page.click("summary")
        expect(page.get_by_text("Let me see.")).to_be_visible()
        press(page, "Copy code")
        assert page.evaluate("navigator.clipboard.readText()") == CODE
        page.reload()
    expect(page.locator("#prompt")).to_have_value("A draft")
    assert complaints == []


def test_what_a_model_or_a_user_writes_stays_text_and_the_policy_backs_that(page, server):
    say(page, f"{HOSTILE}$")
    expect(page.locator(".markdown pre")).to_have_text("</code><iframe src=/>")
    expect(page.locator(".markdown")).to_contain_text('<script>document.title = "run"</script><img')
    assert page.locator(".user p").text_content() == f"{HOSTILE}$"
    assert page.locator(":is(#messages, #conversations) :is(img, script, style, iframe)").count() == 0
    assert page.locator("a").evaluate_all("all => all.map(a => a.href)") == ["http://localhost:1/b"]

    other_origin = server.url.replace("127.0.0.1", "localhost")
    violated = page.evaluate(
        """async origin => {
            const violated = new Set();
            document.addEventListener("securitypolicyviolation", event => violated.add(event.effectiveDirective));
            document.body.appendChild(document.createElement("p")).innerHTML =
                `<style>*{}</style><img src=page/none onerror="document.title = 1">`;
            await fetch(`${origin}/health`).catch(() => {});
            for (let n = 0; n < 1000 && violated.size < 3; n++) await new Promise(done => setTimeout(done, 20));
            return [...violated].sort();
        }""",
        other_origin,
    )
    assert (violated, page.title()) == (["connect-src", "script-src-attr", "style-src-elem"], "Seamline")


@slow
def test_stop_ends_the_work_and_keeps_the_text(page, server):
    begin_endless(page)
    press(page, "Stop")
    expect(page.locator(".facts")).to_contain_text("Stopped")
    until(server.is_idle)
    assert say(page, "Next%")["messages"][1]["content"].startswith("aaa")


@slow
def test_retry_and_edit_replace_the_last_turn_and_an_earlier_edit_makes_a_copy(page):
    say(page, "One?")
    asked = say(page, "Two?")
    assert answered(page, lambda: press(page, "Retry")) == asked
    assert edit(page, 1, "Three%")["messages"] == [*asked["messages"][:2], {"role": "user", "content": "Three%"}]
    expect(page.locator(".markdown").last).to_have_text("Second answer.")
    assert stored(page) == [["One?", "Three%"]]
    edit(page, 0, "Four%")
    expect(page.locator("article > p")).to_have_text(["Four%"])
    assert stored(page) == [["Four%"], ["One?", "Three%"]]
    press(page, "Delete Four%")
    press(page, "One?")
    expect(page.locator("article > p")).to_have_text(["One?", "Three%"])
    assert stored(page) == [["One?", "Three%"]]


@slow
def test_it_asks_for_the_key_and_keeps_it_out_of_addresses(visit, agent_server):
    page, addresses = visit(agent_server), []
    page.on("request", lambda request: addresses.append(request.url))
    page.get_by_label("API key").fill("wrong")
    press(page, "Connect")
    expect(page.locator("#wrong-key")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("#unreachable")).to_contain_text("needs a key")
    page.fill("#prompt", "Hello")
    press(page, "Send")
    page.get_by_label("API key").fill("key")
    page.keyboard.press("Enter")
    expect(page.locator(".markdown")).to_contain_text("I will look.")
    expect(page.locator("#send")).to_have_text("Send")
    page.reload()
    say(page, "Again")
    assert [address for address in addresses if "key" in address] == []
    assert "key" not in page.evaluate("Object.keys(localStorage).join() + document.cookie")


def test_the_first_format_opens_and_what_cannot_be_read_is_left_alone(page):
    entries = {"old": json.dumps(FORMAT_1), "damaged": '{"format": 1, "mess', "later": '{"format": 2, "messages": []}'}
    page.evaluate("([prefix, all]) => { for (const id in all) localStorage[prefix + id] = all[id] }", [PREFIX, entries])
    page.reload()
    press(page, "An old question")
    expect(page.locator(".markdown em")).to_have_text("old")
    expect(page.locator(".facts")).to_have_text("Cut off at the token limit")
    assert [each["content"] for each in say(page, "And%")["messages"]][::2] == ["Be brief.", "An *old* reply"]
    assert downloaded(page, "Unreadable: download it") in (entries["damaged"], entries["later"])
    assert all(page.evaluate(f"localStorage['{PREFIX}{name}']") == entries[name] for name in ("damaged", "later"))


@slow
def test_settings_reach_the_request_and_new_conversations(page):
    press(page, "Settings")
    expect(page.get_by_label("Top-k")).to_have_attribute("placeholder", "40")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Max tokens").fill("1")
    page.get_by_label("Temperature").fill("0")
    press(page, "Done")
    page.reload()
    press(page, "New chat")
    asked = say(page, "Hi%")
    assert (asked["messages"][0], asked["temperature"]) == ({"role": "system", "content": "Be brief."}, 0)
    assert "top_k" not in asked
    expect(page.locator(".markdown")).to_have_text("Second")
    expect(page.locator(".facts")).to_contain_text("Cut off")


@slow
def test_an_error_is_told_in_words_and_no_text_is_lost(page):
    say(page, "Break!")
    expect(page.locator("#error")).to_contain_text("finite")
    expect(page.locator(".markdown")).to_contain_text("All is")
    page.route(f"**{CHAT}", lambda route: route.abort())
    say(page, "Anyone%")
    expect(page.locator("#error")).to_contain_text("does not answer")
    expect(page.locator("#prompt")).to_have_value("Anyone%")
    answered(page, lambda: press(page, "Retry"))
    edit(page, 0, "Changed%")
    expect(page.locator("#prompt")).to_have_value("Changed%\n\nAnyone%")
    expect(page.locator(".markdown")).to_contain_text("All is")
    assert stored(page) == [["Break!"]]


@slow
def test_a_reply_goes_on_behind_another_conversation_and_a_reload_keeps_its_start(page, server):
    begin_endless(page)
    press(page, "New chat")
    say(page, "Other%")
    press(page, "Go on")
    expect(page.locator("#send")).to_have_text("Stop")
    page.reload()
    expect(page.locator(".facts")).to_contain_text("Interrupted")
    expect(page.locator(".markdown")).to_contain_text("aaa")
    until(server.is_idle)
    assert stored(page) == [["Go on"], ["Other%"]]


@slow
def test_two_tabs_follow_each_other_and_a_conflict_keeps_both(page, visit, server):
    say(page, "One%")
    other = visit(server)
    press(other, "One%")
    say(other, "Two%")
    expect(page.locator(".user > p")).to_have_text(["One%", "Two%"])
    press(page, "Edit")  # which holds this tab at its version
    say(other, "Three%")
    page.get_by_label("Edited message").fill("Mine%")
    answered(page, lambda: press(page, "Send again"))
    assert stored(page) == [["One%", "Mine%"], ["One%", "Two%", "Three%"]]


@slow
def test_a_full_store_is_told_and_loses_nothing(page):
    say(page, f"Old {'x' * 2000}%")
    page.evaluate("for (let n = 1 << 23; n; n >>= 1) try { localStorage[n] = 'x'.repeat(n) } catch {}")
    press(page, "New chat")
    say(page, "New%")
    expect(page.locator("#unsaved")).to_be_visible()
    assert json.loads(downloaded(page, "download what is unsaved"))[0]["messages"][1]["content"] == "Second answer."
    page.get_by_label("Delete Old").click()
    expect(page.locator("#unsaved")).to_be_hidden()
    assert stored(page) == [["New%"]]


@slow
def test_the_keyboard_alone_is_enough(page):
    def reach(name):
        for _ in range(30):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent") == name:
                return page.keyboard.press("Enter")
        raise AssertionError(f"Tab never reaches {name}.")

    page.keyboard.type("One")
    page.dispatch_event("#prompt", "keydown", {"key": "Enter", "isComposing": True})
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("two%")
    assert answered(page, lambda: page.keyboard.press("Enter"))["messages"][0]["content"] == "One\ntwo%"
    answered(page, lambda: reach("Retry"))
    expect(page.locator("#prompt")).to_be_focused()
    reach("Edit")
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Edit")).to_be_focused()
    reach("Settings")
    expect(page.get_by_label("System prompt")).to_be_focused()
    page.keyboard.press("Escape")
    reach("Plan")
    expect(page.locator("#plan")).to_be_visible()
    reach("New chat")
    expect(page.locator("#welcome")).to_be_visible()


@slow
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_both_tabs_fit_a_phone_with_the_contrast_that_wcag_asks(page, scheme):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 320, "height": 600})
    say(page, f"{'w' * 200}?")
    expect(page.locator(".markdown td")).to_be_attached()
    for tab, pane, ready in (("Chat", "scroller", "pre"), ("Plan", "plan", "#planned dl")):
        page.get_by_role("tab", name=tab).click()
        expect(page.locator(ready)).to_be_visible()
        assert page.evaluate(f"[document.body, document.getElementById('{pane}')].map(e => e.scrollWidth)") == [320] * 2
        background, least = page.evaluate(CONTRASTS)
        assert (background > 0.5) == (scheme == "light") and least >= 4.5
    press(page, "Conversations")
    press(page, "New chat")
    expect(page.locator("#sidebar")).to_be_hidden()


@slow
def test_the_second_tab_shows_the_plan_and_live_memory(page, server):
    plan = server.http.get("/plan").json()
    begin_endless(page)
    page.get_by_role("tab", name="Plan").click()
    expect(page.locator("#planned")).to_contain_text("131,072 tokens")
    expect(page.locator("#planned")).to_contain_text(f"cache {plan['devices'][0]['cache'] / 2**20:.1f} MiB")
    requests = page.locator("#memory td").nth(2)
    expect(requests).to_have_text("1")
    page.get_by_label("Delete Go on").click()
    expect(requests).to_have_text("0")
    assert stored(page) == []


@slow
def test_the_plan_of_a_described_card_shows_its_estimate_or_its_remedies(page, scripted):
    def show(devices):
        plan = seamline.plan(scripted[0], devices=devices, gpu_layers=-1, context=1 << 17).to_dict()
        page.route("**/plan?*", lambda route: route.fulfill(json=plan), times=1)
        page.get_by_role("tab", name="Plan").click()
        return plan

    decode = show("cuda@24GiB/1008GBps,cpu@32GiB/50GBps")["estimate"]["decode_tps"]
    expect(page.locator("#planned dl")).to_contain_text(f"Estimated decode{decode:,.0f} tokens/s")
    refused = show("cuda@520MiB,cpu@32GiB")
    expect(page.locator("#planned h2")).to_contain_text("does not fit")
    expect(page.locator("#planned")).to_contain_text(refused["remedies"][0])


@slow
def test_the_picker_chooses_between_two_models(visit, scripted, tmp_path):
    with started(shutil.copy(scripted[0], tmp_path / "other.gguf"), *scripted) as server:
        page = visit(server)
        page.get_by_label("Model").select_option("scripted")
        page.get_by_role("tab", name="Plan").click()
        expect(page.locator("#planned h2")).to_have_text("scripted fits")
        expect(page.locator("#memory")).to_contain_text("No model is loaded.")
        page.get_by_role("tab", name="Chat").click()
        say(page, "One%")
        expect(page.locator("#model option")).to_have_text(["other", "scripted (loaded)"])
        page.get_by_label("Model").select_option("other")
        page.reload()
        expect(page.get_by_label("Model")).to_have_value("other")
        say(page, "Two%")
        expect(page.locator(".facts")).to_contain_text(["scripted · ", "other · "])
        page.get_by_role("tab", name="Plan").click()
        expect(page.locator("#memory td:first-child")).to_have_text(["other", "scripted"])


@slow
def test_it_works_without_storage_and_without_the_clipboard_of_secure_pages(page):
    page.add_init_script("""
        window.clipboard = navigator.clipboard;
        Object.defineProperty(navigator, "clipboard", { value: undefined });
        for (const name of ["localStorage", "sessionStorage"])
            Object.defineProperty(window, name, { get() { throw new DOMException("Off", "SecurityError") } });
    """)
    page.reload()
    say(page, "Hi%")
    expect(page.locator("#unsaved")).to_be_visible()
    press(page, "Copy reply")
    assert page.evaluate("clipboard.readText()") == "Second answer."
