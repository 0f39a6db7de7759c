"""Every page and selector in headless Chromium, which can reach the site and nothing else."""

import os
import shutil
from datetime import timedelta
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from greenproof.records import history

pytestmark = pytest.mark.browser

HOST = "site.invalid"
WIDTHS = {"laptop": 1280, "phone": 375}
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


class Visit:
    def __init__(self, page, site, width):
        self.page, self.site, self.width, self.complaints = page, site, width, []
        page.route("**/*", self.serve)
        page.on("console", lambda m: m.type == "error" and self.complaints.append(m.text))
        page.on("pageerror", lambda error: self.complaints.append(str(error)))
        page.on("dialog", lambda dialog: self.complaints.append(dialog.dismiss() or "a dialog"))

    def serve(self, route):
        address = urlsplit(route.request.url)
        path = self.site / unquote(address.path).lstrip("/")
        if address.hostname == HOST and path.is_file():
            route.fulfill(path=path)
        else:
            self.complaints.append(f"it asked for {route.request.url}")
            route.abort()

    def settle(self):
        """Until our charts are drawn, and asv's pages have what they asked for."""
        self.page.wait_for_function("!window.jQuery || ($.asv?.main_json.params && !$.active)")
        self.page.evaluate(
            "async () => { for (const c of document.querySelectorAll('.chart')) await c.drawn; }"
        )

    def open(self, name):
        self.page.goto(f"http://{HOST}/{name}")
        self.settle()
        if folder := os.environ.get("GREENPROOF_SCREENSHOTS"):
            picture = f"{name.replace('/', '-')}-{self.width}.png"
            self.page.screenshot(path=Path(folder, picture), full_page=True)

    def choose_everything(self, first, second):
        """In the page, as there are hundreds of choices. Returns the marks that each drew."""
        return self.page.evaluate(
            """async ([first, second]) => {
                const marks = [], choose = async (select, at) => {
                    select.selectedIndex = at;
                    select.dispatchEvent(new Event("change"));
                    await Promise.all([...document.querySelectorAll(".chart")].map((c) => c.drawn));
                };
                const [outer, inner] = [first, second].map((id) => document.getElementById(id));
                for (let i = 0; i < outer.length; i++) {
                    await choose(outer, i);
                    for (let j = 0; j < inner.length; j++) {
                        await choose(inner, j);
                        const chart = document.querySelector("#drift, #both-margins");
                        marks.push(chart.querySelectorAll(".trace:first-child .point").length);
                    }
                }
                return marks;
            }""",
            [first, second],
        )

    def our_pages(self):
        for name in sorted(path.name for path in self.site.glob("*.html")):
            self.open(name)
            page = self.page
            assert page.evaluate("document.documentElement.scrollWidth") <= self.width, name
            assert not page.locator("main script, main a[href^=http], main b:text-is('b')").count()
            for link in page.eval_on_selector_all("a", "all => all.map(a => a.pathname)"):
                assert (self.site / link.lstrip("/")).is_file(), (name, link)
            for chart in page.locator(".chart").all():
                assert chart.locator(".point").count() or "nothing to show" in chart.inner_text()
                assert chart.bounding_box()["width"] <= self.width, name
            for pair in (("group", "series"), ("a", "b")):
                if page.locator(f"#{pair[0]}").count():
                    assert min(self.choose_everything(*pair)) > 0, name
            assert self.complaints == [], name


@pytest.fixture(params=WIDTHS.values(), ids=WIDTHS)
def visit(request):
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "these tests need chromium on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        page = browser.new_page(
            viewport={"width": request.param, "height": 800}, is_mobile=request.param < 500
        )
        yield lambda site: Visit(page, site, request.param)
        browser.close()


def test_a_fleets_site(five_days, visit):
    visited = visit(five_days[1])
    visited.our_pages()
    for name, selector in [("index", "#devices"), ("compare", "#facts"), ("pool-beta", "#drift")]:
        visited.open(f"{name}.html")
        assert "<script>alert(1)</script>" in visited.page.text_content(selector), name


@pytest.mark.parametrize(("days_later", "has_green"), [(0, True), (30, False)])
def test_a_site_that_is_never_rebuilt_loses_its_green(shell, result, visit, days_later, has_green):
    for age in (1, 0):
        history.add(shell.folder / "h", history.point("a", [result(age)], None, outcome="passed"))
    assert shell("dashboard", "--history", "h").code == 0
    visited = visit(shell.folder / "greenproof-site")
    visited.page.clock.set_fixed_time(history.now() + timedelta(days=days_later))
    is_green = """all => all.map((each) => getComputedStyle(each)).some((style) =>
        [style.color, style.backgroundColor, style.fill].includes("rgb(26, 127, 75)"))"""
    for name in ("index", "pool-a", "compare"):
        visited.open(f"{name}.html")
        # The first page's legend explains the green tick, and is no result.
        shown = visited.page.eval_on_selector_all("main *:not(.legend *)", is_green)
        assert (shown, "stale" in visited.page.inner_text("main")) == (has_green, not has_green)


def test_the_site_of_the_committed_results_with_asvs_pages(shell, root, visit):
    done = shell("dashboard", "--results", root / "results", "--asv", root / "asv.conf.json")
    assert (done.code, done.err) == (0, "")
    visited = visit(shell.folder / "greenproof-site")
    visited.our_pages()

    page, is_drawn = (
        visited.page,
        """canvas => {
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return data.some((red, at) => at % 4 === 0 && Math.abs(red - data[at + 2]) > 60);
    }""",
    )
    visited.open("asv/index.html")
    tiles = page.locator("a.benchmark-container")
    assert "op margin" in tiles.all_inner_texts()
    for place in range(tiles.count()):
        tiles.nth(place).scroll_into_view_if_needed()
        assert tiles.nth(place).locator("canvas.flot-base").evaluate(is_drawn), place
        tiles.nth(place).click()
        page.wait_for_selector("#main-graph canvas.flot-base")
        if "track_solve?" in page.url:
            chosen = page.locator("#graphdisplay-navigation-params a.active").all_inner_texts()
            assert {"device", "hybrid", "lstsq"} & set(chosen) == {"device", "hybrid"}
        visited.settle()
        page.go_back()
        page.evaluate("dispatchEvent(new Event('resize'))")  # which redraws the hidden graph
    for view, menu, shown in [
        ("solvers.Solvers.track_solve", "#graphdisplay-navigation", "#main-graph canvas.flot-base"),
        ("/summarylist", "#summarylist-navigation", "#summarylist-body table"),
    ]:
        visited.open(f"asv/index.html#{view}")
        buttons = page.locator(f"{menu} a.btn")
        buttons.first.wait_for()
        for place in range(buttons.count()):
            buttons.nth(place).dispatch_event("click")
            visited.settle()
            # A choice can take other buttons away, so each is made from the view's first state.
            page.goto("about:blank")
            visited.open(f"asv/index.html#{view}")
            page.wait_for_selector(shown)
    visited.open("asv/index.html#/regressions")
    assert page.is_visible("#regressions-display")
    assert visited.complaints == []
