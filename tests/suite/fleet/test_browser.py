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
WIDTHS = {"laptop": 1280, "phone": 390}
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
                    const address = location.hash;
                    const followed = new Promise((done) => addEventListener("hashchange", done));
                    select.selectedIndex = at;
                    select.dispatchEvent(new Event("change"));
                    if (location.hash !== address) await followed;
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
            links = page.eval_on_selector_all("a", "all => all.map(a => [a.pathname, a.hash])")
            for path, anchor in links:
                text = (self.site / path.lstrip("/")).read_text()
                assert "=" in anchor or not anchor or f'id="{anchor[1:]}"' in text, (name, anchor)
            assert page.locator(".chart + .values").count() == page.locator(".chart").count()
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


def what_is_broken_now(visited):
    page = visited.page
    visited.open("index.html")
    first = page.locator(".broken a").nth(1)
    assert first.inner_text() == "op mm: 40 times its limit"
    assert first.bounding_box()["y"] < 800
    assert not page.locator("table .badge:not(a *), table .sign:not(a *)").count()
    for badge in page.locator("#devices .badge").all():
        box = badge.bounding_box()
        assert box["x"] + box["width"] <= visited.width
    page.locator("#requirements a:has(.fail)").click()
    assert "op mm" in page.inner_text(":target")


def how_do_i_see_it_myself(visited):
    page = visited.page
    visited.open("pool-alpha.html")
    page.locator("#run-2 .notes a").click()
    failure = page.locator(":target")
    assert "expected 0.7" in failure.inner_text()
    assert failure.locator("pre").inner_text().endswith("-k 'ops.accuracy[mm-sizes]'")
    assert failure.locator("a[download]").inner_text() == "mm-e3b0c442.py"


def what_changed(visited):
    page = visited.page
    visited.open("index.html")
    page.locator(".moves a", has_text="step, medium (hybrid)").click()
    page.wait_for_selector("#drift .point")
    assert [page.input_value(each) for each in ("#group", "#series")] == ["Time", "step, medium"]
    assert 0 <= page.locator("#drift").bounding_box()["y"] < 800
    assert "on " in (first := page.locator(".moves li").first.inner_text())
    assert ("lasting" in first, "580.2" in first) == (True, True)


def which_solver(visited):
    page = visited.page
    visited.open("pool-alpha.html")
    assert "the on-device solver is faster" in page.inner_text("#answer")
    assert "factorisation on the host" in page.inner_text("#answer + p")
    assert page.locator("#answer").bounding_box()["y"] < page.locator("#ratios").bounding_box()["y"]
    page.locator("#ratios + .values summary").focus()
    page.keyboard.press("Enter")
    assert "step, medium\t3\t3 to 3" in page.inner_text("#ratios + .values table")


def can_i_send_this(visited):
    page, headings = visited.page, "#facts th"
    visited.open("compare.html")
    opening = page.locator(headings).all_inner_texts()
    page.select_option("#a", "pool-alpha")
    page.wait_for_selector(f"{headings}:nth-child(2):text('alpha (pool)')")
    address, chosen = page.url, page.locator(headings).all_inner_texts()
    page.get_by_text("Overview").click()
    page.go_back()
    assert (page.input_value("#a"), page.locator(headings).all_inner_texts()) == (
        "pool-alpha",
        chosen,
    )
    page.go_back()
    page.wait_for_selector(f"{headings}:nth-child(2):text('beta (pool)')")
    assert (page.input_value("#a"), page.locator(headings).all_inner_texts()) == (
        "pool-beta",
        opening,
    )
    page.goto("about:blank")
    page.goto(address)
    assert page.locator(headings).all_inner_texts() == chosen


def test_a_fleets_site(week, visit):
    visited = visit(week[1])
    visited.our_pages()
    for question in (
        what_is_broken_now,
        how_do_i_see_it_myself,
        what_changed,
        which_solver,
        can_i_send_this,
    ):
        question(visited)
        assert visited.complaints == [], question
    for name, selector in [
        ("index", "#devices"),
        ("compare", "#facts"),
        ("pool-beta", "#drift + .values"),
    ]:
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
    (own := shell.folder / "public/CNAME").parent.mkdir()
    own.touch()
    asv = "--asv", root / "asv.conf.json", f"--asv-flag=--html-dir={own.parent}"
    done = shell("dashboard", "--results", root / "results", *asv)
    assert (done.code, done.err, own.exists()) == (0, "", True)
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
    assert page.evaluate("window.open($.asv.main_json.show_commit_url + 'e123c66')") is None
    page.click("#way-back")
    assert page.title().startswith("Overview")
    assert visited.complaints == []
