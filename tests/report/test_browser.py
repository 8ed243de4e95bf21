"""The pages in a real browser: on their own, and in a frame like the KFP UI's."""

import html

import pytest
from typer.testing import CliRunner

import melaflow
from melaflow.cli.app import app

SECTIONS = [
    "The threshold, and what another would cost",
    "Missed melanomas",
    "For whom it works",
    "What else gets flagged",
    "On external data",
    "Every model",
    "Masks and Gabor responses",
    "How it was trained",
    "Features before and after CovD training",
    "The data",
    "The run",
]
# By run of `gated_store`: a phrase of its report's answer, and of its comparison with `short`.
STATES = {
    "promoted": (
        "Promoted: it became the champion.",
        "Keep promoted: the promotion gate prefers it",
    ),
    "rejected": ("Rejected: it did not become the champion.", "The gate rejected rejected."),
    "held": ("melaflow promote held --release", "Use held: the alternative falls short"),
    "inconclusive": ("Inconclusive: it did not become", "melaflow compare promoted inconclusive"),
    "unchallenged": ("The champion stays promoted.", "The champion, promoted, is not among"),
    "short": ("Falls short of its 90% target", "short falls short of its 90% target"),
}
A4_CONTENT_WIDTH = 703
FIND_LAYOUT_DEFECTS = """() => {
    const select = selector => [...document.querySelectorAll(selector)];
    const countLines = element => {
        const range = document.createRange();
        range.selectNodeContents(element);
        return new Set([...range.getClientRects()].map(box => Math.round(box.top))).size;
    };
    const isClipped = element => element.scrollWidth > element.clientWidth + 1;
    const isToken = element => /^(SYN\\w+|[-+.\\d]{1,12})$/.test(element.textContent);
    return [
        ...select("html, .scroll, th, td, figure").filter(isClipped),
        ...select("b, span").filter(element => isToken(element) && countLines(element) > 1),
    ].map(element => `${element.tagName} ${element.textContent.slice(0, 60)}`);
}"""
MEASURE_COLORS = """() => {
    const getLuminance = color => color.match(/[\\d.]+/g).slice(0, 3)
        .map(value => ((value / 255 + 0.055) / 1.055) ** 2.4)
        .reduce((sum, value, index) => sum + value * [0.2126, 0.7152, 0.0722][index], 0);
    const getBackground = element => {
        const color = getComputedStyle(element).backgroundColor;
        return color === "rgba(0, 0, 0, 0)" ? getBackground(element.parentElement) : color;
    };
    const ratios = [...document.querySelectorAll("main :not(svg *)")]
        .filter(element => [...element.childNodes].some(node => node.nodeValue?.trim()))
        .map(element => [getComputedStyle(element).color, getBackground(element)].map(getLuminance))
        .map(pair => (Math.max(...pair) + 0.05) / (Math.min(...pair) + 0.05));
    return [getLuminance(getBackground(document.body)), Math.min(...ratios)];
}"""


@pytest.fixture
def open_page(browser):
    """Opens a page. Fails on any request, console message, dialog or error."""
    page, unexpected_events = browser.new_page(viewport={"width": 1280, "height": 800}), []
    for event in ("request", "console", "dialog", "pageerror"):
        page.on(event, lambda details: unexpected_events.append(str(details)))

    def open_page(content, frame_width=None):
        if frame_width:
            frame = f'sandbox="allow-scripts" width={frame_width} srcdoc="{html.escape(content)}"'
            content = f"<iframe {frame}></iframe>"
        page.set_content(content)
        page.frames[-1].wait_for_selector("footer")
        return page.frames[-1]

    yield open_page
    page.close()
    assert unexpected_events == []


def read_report(runs, name):
    return (runs.store / "runs" / name / "report.html").read_text(encoding="utf-8")


def measure_overflow(frame):
    return frame.evaluate("document.documentElement.scrollWidth - innerWidth")


@pytest.mark.parametrize("frame_width", [None, 360])
def test_the_report_has_every_section_and_no_overflow(open_page, runs, frame_width):
    frame = open_page(read_report(runs, "first"), frame_width)
    assert frame.inner_text("h1").startswith("Under its 90% target, within noise")
    assert frame.locator("h2").all_inner_texts() == SECTIONS
    assert measure_overflow(frame) <= 0
    overflow_script = (
        "all => all.map(table => table.parentNode.scrollWidth - table.parentNode.clientWidth)"
    )
    assert max(frame.eval_on_selector_all(".forest", overflow_script)) <= 0
    widths = frame.eval_on_selector_all("img", "all => all.map(image => image.naturalWidth)")
    assert len(widths) >= 14
    assert min(widths) > 0
    charts = frame.eval_on_selector_all("svg", "all => all.map(chart => chart.clientWidth)")
    assert len(charts) == 8
    assert min(charts) > 120
    assert frame.locator("a, script").count() == 0


def test_users_text_stays_text_in_the_report(open_page, runs):
    frame = open_page(read_report(runs, "hostile"), 360)
    assert runs.text in frame.locator(".forest th[scope=row]").all_inner_texts()
    assert frame.inner_text(".pictures figcaption").startswith(runs.text)
    assert runs.text in frame.text_content("details p")  # The image that was left out.
    assert frame.locator("img:not([src^='data:'])").count() == 0
    assert measure_overflow(frame) <= 0


def test_the_comparison_overlays_the_curves_and_keeps_text_as_text(open_page, runs, tmp_path):
    out = tmp_path / "new directory" / "comparison.html"
    arguments = [
        "compare",
        "first",
        "worse",
        "hostile",
        "--store",
        str(runs.store),
        "--out",
        str(out),
    ]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    frame = open_page(out.read_text(encoding="utf-8"), 360)
    assert frame.locator(".legend span").all_inner_texts() == ["first", "worse", "hostile"]
    assert frame.locator("polyline.bold").count() == 3
    assert runs.text in frame.locator("td").all_text_contents()
    assert frame.locator("img:not([src^='data:'])").count() == 0
    assert measure_overflow(frame) <= 0


def check_every_medium(frame):
    """At three widths in both themes, and in print."""
    page = frame.page
    hidden_script = "all => all.filter(element => !element.checkVisibility()).length"
    page.set_viewport_size({"width": A4_CONTENT_WIDTH, "height": 1000})
    page.emulate_media(media="print", color_scheme="dark")
    assert frame.eval_on_selector_all("details > *", hidden_script) == 0
    assert frame.evaluate(FIND_LAYOUT_DEFECTS) == []
    assert frame.evaluate(MEASURE_COLORS)[0] > 0.9
    for scheme in ("light", "dark"):
        page.emulate_media(media="screen", color_scheme=scheme)
        background, contrast = frame.evaluate(MEASURE_COLORS)
        assert (background < 0.1) == (scheme == "dark")
        assert contrast >= 4.5  # WCAG AA
    frame.eval_on_selector_all("details", "all => all.forEach(details => details.open = true)")
    for width in (390, 600, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert frame.evaluate(FIND_LAYOUT_DEFECTS) == [], width


def read_answer(frame):
    return " ".join(frame.locator(".answer, .notice, .steps").all_inner_texts())


@pytest.mark.parametrize("state", STATES)
def test_a_report_gives_its_state_in_every_medium(open_page, gated_store, state):
    frame = open_page((gated_store / "runs" / state / "report.html").read_text(encoding="utf-8"))
    assert STATES[state][0] in read_answer(frame)
    assert frame.inner_text(".masthead .date").endswith(" UTC")
    assert frame.locator(".steps p").count() > 0
    check_every_medium(frame)


@pytest.mark.parametrize("state", STATES)
def test_a_comparison_gives_its_state_in_every_medium(open_page, gated_store, state):
    other = "promoted" if state == "short" else "short"
    frame = open_page(melaflow.compare(other, state, store=gated_store).to_html())
    assert STATES[state][1] in read_answer(frame)
    check_every_medium(frame)


@pytest.mark.parametrize(
    ("model", "expected"), [("worse", "melaflow adapt --model first"), ("model", "within noise")]
)
def test_an_evaluation_gives_its_state_in_every_medium(
    open_page, runs, monkeypatch, model, expected
):
    monkeypatch.setattr("melaflow.load", lambda _: getattr(runs, model))
    frame = open_page(melaflow.evaluate(runs.data, model="first", store=runs.store).to_html())
    assert expected in read_answer(frame)
    check_every_medium(frame)


def test_a_miss_opens_large_with_its_heat_map_inside_the_frame(open_page, runs):
    frame = open_page(read_report(runs, "worse"), 1000)
    misses = frame.locator("section:has(.cases)").first
    photograph, heat = misses.locator("img").first, misses.locator(".heat").first
    assert not heat.is_visible()
    misses.locator(".cases input").first.check()
    misses.get_by_text("Show heat maps").click()
    assert photograph.bounding_box()["width"] > 600
    assert heat.bounding_box() == photograph.bounding_box()
