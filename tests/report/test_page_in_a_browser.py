from dataclasses import replace

import pytest
from browser_support import CONTRASTS, chromium

from seamline.report.page import plan_page

pytestmark = pytest.mark.programs


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def show(browser, tmp_path):
    """Opens a plan's page. It must ask for no other file, and the browser must have no complaint."""
    pages, events = [], []
    path = tmp_path / "plan.html"

    def open_page(plan, model="model.gguf", width=1100, scheme="light"):
        path.write_text(plan_page(plan, model), "utf-8")
        pages.append(page := browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme))
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert set(events) == {path.as_uri()}


def boxes(locator):
    return locator.evaluate_all("all => all.map(element => element.getBoundingClientRect().toJSON())")


def test_nothing_sticks_out_on_a_phone(show, any_plan):
    page = show(any_plan, "a_very_long_name_" * 6 + ".gguf", width=320)
    page.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert all(box["width"] > 200 and box["height"] > 10 for box in boxes(page.locator(".chart")))
    assert page.locator("#choices li, #warnings li").all_inner_texts() == [*any_plan.warnings, *any_plan.choices]


def test_memory_bars_are_to_scale(show, planned):
    plan = planned("two cards")
    bars = show(plan).locator("#memory .bar")
    pixels_per_byte = boxes(bars)[1]["width"] / 2**31
    for index, device in enumerate(plan.to_dict()["devices"][:2]):
        for kind, key in [("free", "budget"), ("weights", "weights"), ("cache", "cache"), ("reserve", "reserve")]:
            (box,) = boxes(bars.nth(index).locator(f".{kind}"))
            assert box["width"] == pytest.approx(device[key] * pixels_per_byte, abs=0.1)


def test_a_refusal_shows_the_shortfall_and_the_remedies(show, planned):
    plan = planned("refusal")
    page, card = show(plan), plan.to_dict()["devices"][0]
    assert page.inner_text("#verdict") == "does not fit"
    assert f"cuda:0 is {card['shortfall'] / 2**20:.1f} MiB short" in page.inner_text("#refusal")
    assert page.locator("#refusal li").all_inner_texts() == plan.remedies != []
    (over,), (budget, _) = boxes(page.locator("i.over")), boxes(page.locator("i.free"))
    assert over["left"] == pytest.approx(budget["right"], abs=0.1)
    assert over["width"] / budget["width"] == pytest.approx(card["shortfall"] / card["budget"], rel=0.01)


def test_eight_cards_have_their_own_colours_and_their_splits_unfold(show, planned):
    plan = planned("eight cards")
    page, splits = show(plan), plan.to_dict()["phases"]["decode"]["splits"]
    homes = page.locator("#layers .labelled i")
    assert homes.all_inner_texts() == [f"cuda:{index}" for index in range(8)]
    assert len(set(homes.evaluate_all("all => all.map(each => getComputedStyle(each).backgroundColor)"))) == 8
    assert page.locator("#splits-decode .posts i").count() == len(splits) - 1

    listed = page.locator("#splits-decode details .chip")
    assert not listed.first.is_visible()
    page.click("#splits-decode summary")
    assert listed.all_inner_texts() == [split["device"] for split in splits]


def test_the_largest_arena_is_open_and_names_its_boxes(show, planned):
    arena = show(planned("streaming")).locator(".arena[open]")
    assert arena.locator(".chip").inner_text() == "cuda:0"
    weight = arena.locator('.close-up .streamed[title*="ffn_up.weight"]').first
    weight.hover()
    assert ": 2.0 MiB at " in weight.get_attribute("title")  # 2048 by 512 in f16


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("set_up", ["eight cards", "refusal", "fallback"])
def test_all_text_has_the_contrast_that_wcag_asks(show, planned, set_up, scheme):
    background, least = show(planned(set_up), scheme=scheme).evaluate(CONTRASTS)
    assert (background > 0.5) == (scheme == "light") and least >= 4.5


def test_names_from_a_model_file_stay_text(show, planned):
    name = """</title></style>"'><img src=x><script>document.title = 1</script>&amp; {{ 7 }} é"""
    page = show(replace(planned("one card"), architecture=name, warnings=[name]), name)
    assert page.locator("img, script").count() == 0
    assert (page.title(), page.inner_text("#warnings li")) == (f"Plan of {name}", name)
