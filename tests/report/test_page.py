"""The page, in a real browser that is offline."""

import json
import re
import shutil
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from made_up_results import made_up_record, made_up_records
from slidebench.report.board.build import build_board
from slidebench.report.p_values import p_clause, short_p
from slidebench.report.page import write_page

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]
MARKUP = "</script><img src=x onerror=alert(1)><!-- {{7*7}} &amp; #=%"


@pytest.fixture(scope="module")
def board():
    real = made_up_records(4, 6, synthetic=False, suites=["main"])
    del real[-1]
    odd = [
        made_up_record(
            MARKUP, name, level, targets=[MARKUP, "b"], suites=[MARKUP], sites=True
        ).model_copy(update={"caveat": MARKUP, "notes": [MARKUP]})
        for name, level in ((MARKUP, 0.9), ("__proto__", 0.8), ("long" * 30, 0.7))
    ]
    others = [
        made_up_record(task, f"encoder{i}", level + 0.1 * i, suites=[task], **options)
        for task, level, options in (
            ("error", 0.5, {"metrics": ["mse"], "noise": 0.001}),
            ("panel", 0.6, {"split": "panel_shift"}),
        )
        for i in range(2)
    ]
    return build_board(real + odd + others)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


class Visit:
    """A tab that notes every request, error and dialog."""

    def __init__(self, browser, file):
        self.url, self.faults = file.as_uri(), []
        self.page = page = browser.new_context(offline=True).new_page()
        page.on("request", lambda r: r.url.startswith(self.url) or self.faults.append(r.url))
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda fault: self.faults.append(str(fault)))

    def __call__(self, **state):
        self.page.goto(f"{self.url}#{urlencode(state)}")
        self.page.evaluate("new Promise(requestAnimationFrame)")
        return self.page

    def cells(self, table, kind):
        return self.page.locator(f"#{table} tbody .{kind}").all_text_contents()


@pytest.fixture(scope="module")
def tab(browser, board, tmp_path_factory):
    write_page(board, file := tmp_path_factory.mktemp("page") / "index.html")
    return Visit(browser, file)


@pytest.fixture
def visit(tab):
    tab.faults.clear()
    tab.page.set_viewport_size({"width": 1280, "height": 800})
    yield tab
    assert tab.faults == []


def suite_named(board, name):
    return next(suite for suite in board.suites if suite.name == name)


def test_the_first_view_is_the_largest_real_ranking(visit, board):
    page, standings = visit(), suite_named(board, "main").standings
    assert visit.cells("ranking", "name") == [standing.row for standing in standings]
    assert visit.cells("ranking", "letters") == [standing.letters for standing in standings]
    assert visit.cells("ranking", "score") == [
        *(f"{s.mean:.3f} {s.ci_low:.3f} to {s.ci_high:.3f}" for s in standings[:3]),
        "–",  # noqa: RUF001
    ]
    assert visit.cells("ranking", "mark")[:3] == ["† seen in 1 of 6", "✓ clean", "? unknown"]
    expect(page.locator("#simulated")).to_be_hidden()
    expect(page.get_by_role("link", name="Rankings")).to_have_attribute("aria-current", "page")


def test_sorting_and_filtering_survive_a_reload(visit, board):
    page = visit(view="ranking")
    page.get_by_role("button", name="Params").press("Enter")
    by_size = sorted(
        (standing.row for standing in suite_named(board, "main").standings),
        key=lambda row: board.rows[row].cost.parameters,
    )
    assert visit.cells("ranking", "name") == by_size
    for _ in range(2):
        page.get_by_role("button", name="Mean AUROC").click()
    assert visit.cells("ranking", "name") == ["encoder2", "encoder1", "encoder0", "encoder3"]
    page.get_by_label("Pretraining", exact=True).press("ArrowDown")
    expect(page.locator("#ranking tbody .name")).to_have_text(["encoder2", "encoder1"])
    expect(page.get_by_label("Pretraining", exact=True)).to_be_focused()
    page.get_by_role("searchbox").fill("DER1")
    page.reload()
    expect(page.locator("#ranking tbody .name")).to_have_text(["encoder1"])
    page.get_by_role("searchbox").fill("none such")
    expect(page.get_by_text("Nothing matches.").first).to_be_visible()


def test_a_task_shows_scores_site_effects_and_commands(visit, board):
    page, task = visit(), board.tasks["task0"]
    page.get_by_role("link", name="Open task0").click()
    expect(page.locator("h1")).to_have_text("task0")
    entries = task.columns[0].entries
    assert visit.cells("scores", "name") == [entry.row for entry in entries]
    assert "encoder0 saw TCGA" in visit.cells("scores", "mark")[0]
    assert [text[:5] for text in visit.cells("sites", "score")[:4]] == [
        *("0.880", "0.780", "0.700", "0.950")
    ]
    assert visit.cells("croma", "number")[:3] == ["0.250", "-0.125", "60%"]
    assert visit.cells("commands", "command code") == [result.command for result in task.results]
    page.get_by_role("button", name="Copy").first.click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    spans = [bar.bounding_box() for bar in page.locator("#scores .span").all()]
    scales = [box["width"] / (e.ci_high - e.ci_low) for box, e in zip(spans, entries, strict=True)]
    assert scales == pytest.approx([scales[0]] * 4, rel=0.05)
    page.go_back()
    expect(page.locator("h1")).to_have_text("main")


def test_pairs_carry_the_boards_numbers(visit, board):
    suite, column = suite_named(board, "main"), board.tasks["task1"].columns[1]
    views = [
        ({"suite": suite.title}, suite.comparisons),
        ({"suite": suite.title, "test": suite.wilcoxon[0].test}, suite.wilcoxon),
        ({"task": "task1", "metric": column.metric}, column.comparisons),
    ]
    for state, pairs in views:
        page = visit(view="compare", **state)
        expect(page.locator("header strong")).to_have_text(pairs[0].test)
        assert visit.cells("pairs", "name") == [pair.a for pair in pairs]
        assert visit.cells("pairs", "against") == [pair.b for pair in pairs]
        texts = " ".join(visit.cells("pairs", "score")).replace("\N{MINUS SIGN}", "-")
        assert [*map(float, texts.replace("to", "").split())] == pytest.approx(
            [x for pair in pairs for x in (pair.difference, pair.ci_low, pair.ci_high)], abs=6e-5
        )
        assert [float(p.lstrip("<")) for p in visit.cells("pairs", "number")] == pytest.approx(
            [p for pair in pairs for p in (pair.p, pair.p_adjusted)], abs=6e-4
        )
        verdicts = ["better" in text for text in visit.cells("pairs", "mark")]
        assert verdicts == [pair.p_adjusted < 0.05 for pair in pairs]


def test_a_larger_error_is_worse(visit):
    visit(view="compare", task="error", encoder="encoder1")
    assert visit.cells("pairs", "score")[0].startswith("+0.")
    assert visit.cells("pairs", "mark") == ["▼ worse"]


def test_every_view_keeps_names_as_text_marks_simulation_and_fits_a_phone(visit, board):
    visit.page.set_viewport_size({"width": 340, "height": 700})
    title = suite_named(board, MARKUP).title
    for state in (
        {"view": "ranking", "suite": title},
        {"view": "task", "task": MARKUP},
        {"view": "compare", "suite": title},
        {"view": "encoder", "encoder": MARKUP},
    ):
        page = visit(**state)
        expect(page.locator("h1")).to_contain_text(MARKUP)
        expect(page.locator("#simulated")).to_be_in_viewport()
        assert page.title().startswith("SIMULATED")
        assert page.evaluate("[document.images.length, document.body.scrollWidth]") == [0, 340]
    for view in ("task", "encoder"):
        assert MARKUP in "".join(visit(view=view).locator("#list .name").all_text_contents())


def test_biomarker_shares_and_stale_links(visit, board):
    visit(view="task", task="panel")
    first = board.tasks["panel"].biomarkers[0]
    assert visit.cells("biomarkers", "number") == [f"{first.better:.1%}", f"{first.worse:.1%}"]
    expect(visit(view="constructor", suite="gone").locator("h1")).to_have_text("main")
    expect(visit(view="task", task="gone").locator("h1")).to_have_text("Tasks")


def test_the_theme_follows_the_system_until_it_is_switched(visit):
    page = visit()
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)
    page.get_by_role("button", name="Dark theme").click()
    expect(page.locator("body")).to_have_css("background-color", light)


def test_the_file_is_reproducible_and_takes_only_what_it_shows(tmp_path):
    hidden = {"specs": {"task": {"table": "/home/me/labels.csv"}}, "hardware": {"host": "node7"}}
    records = [record.model_copy(update=hidden) for record in made_up_records(2, 1)]
    for name in "ab":
        write_page(build_board(records), tmp_path / name)
    text = (tmp_path / "a").read_text()
    assert text == (tmp_path / "b").read_text()
    assert "default-src 'none'" in text and not re.search("unsafe-|/home/me|node7", text)
    content = json.loads(re.search('application/json">(.*?)</script>', text)[1])
    assert [row["name"] for row in content["rows"]] == ["encoder0", "encoder1"]


def test_rounding_never_carries_p_over_the_level():
    assert [*map(short_p, (0.04999, 0.05001, 0.00123, 1e-9, 1.0))] == [0.0499, 0.05, 0.0012, 0, 1]
    clauses = ["p < 0.05", "p = 0.432", "p = 0.0012", "p < 0.0001"]
    assert [*map(p_clause, (0.04999, 0.4321, 0.00123, 1e-9))] == clauses


@pytest.mark.heavy
def test_thirty_encoders_on_a_hundred_tasks_stay_small(browser, tmp_path):
    write_page(build_board(made_up_records(30, 100)), file := tmp_path / "index.html")
    assert file.stat().st_size < 3e6
    visit = Visit(browser, file)
    page = visit(view="compare", task="task99")
    assert len(visit.cells("pairs", "name")) == 50
    page.get_by_role("button", name="Show all 435").click()
    assert len(visit.cells("pairs", "name")) == 435 and visit.faults == []


def test_many_notes_are_folded(browser, tmp_path):
    record = made_up_record().model_copy(update={"notes": [f"Remark {i}." for i in range(9)]})
    write_page(build_board([record]), file := tmp_path / "index.html")
    page = Visit(browser, file)(view="task", task="lung")
    expect(page.get_by_text("Remark 8.")).to_be_hidden()
    page.get_by_text("9 notes").click()
    expect(page.get_by_text("Remark 8.")).to_be_visible()
