import csv
import json
import re
import shutil
import time
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import slidebench
from made_up import feature_cohort
from made_up_results import made_up_record, made_up_records, write_records
from slidebench.report.board.build import build_board
from slidebench.report.board.publishing import write_tables

NASTY = "=1+1 <b>x</b> | *y* [z](u) `c` & 5% $m$ _i_ \\input{f} {{q}} ~#"


@pytest.fixture
def no_figures(monkeypatch):
    """They take most of the time, and have their own tests."""

    def write_figures(board, folder):
        folder.mkdir()
        (folder / f"{len(board.rows)}.pdf").write_text("a figure")

    monkeypatch.setattr("slidebench.report.figures.write_figures", write_figures)


def edit(file, change):
    record = json.loads(Path(file).read_text())
    change(record)
    Path(file).write_text(json.dumps(record))


@pytest.mark.parametrize("split", [{}, {"kind": "few_shot", "k": [4], "draws": 3}])
def test_from_a_run_to_a_folder_without_patients(cli, tmp_path, no_figures, split):
    feature_cohort(split=split, features={"f": "feats.npz", "g": "feats.npz"})
    results = slidebench.run(["mean:f", "mean:g"], "task.yaml")
    found = cli("leaderboard results --out site --json").json
    assert list(found) == ["scores", "ranking", "comparisons"]
    for score in (s.plain() for record in results.records for s in record.scores):
        assert any(score.items() <= line.items() for line in found["scores"])
    same = {"a": "mean:f", "b": "mean:g", "difference": 0, "p": 1}
    assert same.items() <= found["comparisons"][0].items()
    margin = results.records[0].scores[0].least_margin
    ends = [found["comparisons"][0][end] for end in ("ci_low", "ci_high")]
    assert ends == pytest.approx([-margin, margin])
    assert {"task", "target", "metric", "test", "p_adjusted"} < set(found["comparisons"][0])
    assert [(line["rank"], line["letters"]) for line in found["ranking"]] == [(1, "a")] * 2
    assert json.loads(Path("site/leaderboard.json").read_text()) == found
    published = "".join(f.read_text() for f in Path("site").rglob("*") if f.is_file())
    assert "patient-0" not in published and str(tmp_path) not in published
    assert cli("leaderboard results --out site --check").code == 0
    assert len(slidebench.leaderboard(results).comparisons) == len(found["comparisons"])
    assert "Do not publish" in cli("leaderboard results --out .").err


def test_the_terminal_shows_marks_cost_sites_and_simulation(cli):
    write_records(made_up_records(3, 2), "results")
    shown = cli("leaderboard results --full").out
    for text in ("seen in 1 of 2", "unknown", "clean", "580M", "Sites held out", "SIMULATED"):
        assert text in shown


def test_many_targets_flood_neither_the_screen_nor_a_latex_page(cli, tmp_path):
    targets = [f"gene{i}" for i in range(60)]
    records = [made_up_record(encoder=e, targets=targets, metrics=["auroc"]) for e in "ab"]
    shown = cli("leaderboard", str(write_records(records, "results"))).out
    assert "mean of 60" in shown and "Holm p" in shown and shown.count("\n") < 30
    assert cli("leaderboard results --full").out.count("\ngene") == 120
    write_tables(build_board(records), tmp_path)
    tables = (tmp_path / "leaderboard.tex").read_text().split(r"\midrule")
    counts = [table.count("\ngene") for table in tables]
    assert max(counts) < 45 and sum(counts) % 120 == 0 < sum(counts)


def test_hidden_folders_are_skipped_and_copies_count_once():
    write_records([made_up_record()], "results")
    write_records([made_up_record(labels="old")], "results/.earlier-linear")
    shutil.copytree("results", "copy")
    Path("results/loop").symlink_to(".")
    assert len(slidebench.leaderboard(["results", "copy", "results/0"]).ranking) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record.update(schema_version=99, scores={}), "newer slidebench"),
        (lambda record: record["scores"][0].update(more=1), "newer slidebench (see its more)"),
        (lambda record: record.update(versions={"slidebench": "9.0"}, seed=[]), "newer slidebench"),
        (lambda record: record.pop("scores"), "scores: Field required"),
        (lambda record: record["scores"][0].update(folds=None), "lacks its folds"),
        (lambda record: record.update(synthetic=False), "differs from the record"),
        (lambda record: record["scores"][0].update(value=float("nan")), "damaged"),
    ],
)
def test_a_bad_record_is_named(cli, change, message):
    write_records([made_up_record()], "results")
    edit("results/0/result.json", change)
    outcome = cli("leaderboard results")
    assert outcome.code == 2 and "results/0/result.json" in outcome.err and message in outcome.err


def test_missing_empty_and_cut_off_results(cli):
    assert "no folder absent" in cli("leaderboard absent").err
    Path("empty").mkdir()
    assert "no result.json in empty" in cli("leaderboard empty").err
    Path("empty/result.json").write_text('{"schema_version": 1, "ta')
    assert "damaged" in cli("leaderboard empty").err


@pytest.mark.parametrize("split", ["kfold", "fixed", "few_shot"])
@pytest.mark.parametrize("field", ["value", "ci_low"])
def test_check_finds_an_improved_score(cli, split, field):
    write_records([made_up_record(split=split)], "results")
    assert cli("leaderboard results --check").code == 0
    edit("results/0/result.json", lambda r: (s := r["scores"][0]).update({field: s[field] + 0.005}))
    assert "contradicts itself" in cli("leaderboard results --check").err


def test_check_finds_stale_tables_and_writes_nothing(cli, no_figures):
    write_records(made_up_records(2, 1), "results")
    cli("leaderboard results --out site")
    write_records([made_up_record("task0", "new")], "results/more")
    outcome = cli("leaderboard results --out site --check")
    assert outcome.code == 2 and "leaderboard.md" in outcome.err
    assert "new" not in Path("site/leaderboard.md").read_text()


def test_out_replaces_only_its_own_files(cli, no_figures):
    write_records(made_up_records(2, 1), "results")
    Path("site/figures").mkdir(parents=True)
    for name in ("site/index.html", "site/figures/mine.pdf", "notes.txt"):
        Path(name).write_text("mine")
    outcome = cli("leaderboard results --out site")
    assert outcome.code == 2 and "index.html" in outcome.err
    assert Path("site/index.html").read_text() == "mine" and not Path("site/scores.csv").exists()
    Path("site/index.html").unlink()
    assert cli("leaderboard results --out site").code == 0
    edit("site/.slidebench-leaderboard.json", lambda names: names.append("../notes.txt"))
    assert cli("leaderboard results/0 --out site").code == 0
    assert {file.name for file in Path("site/figures").iterdir()} == {"1.pdf", "mine.pdf"}
    assert Path("notes.txt").exists() and not Path("site/comparisons.csv").exists()


def test_names_stay_text_in_every_format(tmp_path):
    records = [made_up_record(f"{NASTY}\n# x", name, suites=[NASTY]) for name in (NASTY, "b")]
    write_tables(build_board(records), tmp_path)
    markdown = MarkdownIt().enable(["table", "strikethrough"])
    tokens = markdown.parse((tmp_path / "leaderboard.md").read_text())
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert NASTY in [child.content for child in inline]
    assert sum(token.tag == "h1" for token in tokens) == 2

    latex = (tmp_path / "leaderboard.tex").read_text().split("\n", 1)[1]
    assert r"\toprule" in latex and r"\input" not in latex
    assert not re.search(r"(?<!\\)[%$#_]|[~<>|]", latex)
    for body in re.findall(r"\\toprule\n(.*?)\n\\bottomrule", latex, re.S):
        rows = [row for row in body.splitlines() if not row.startswith((r"\mid", r"\multi"))]
        assert len({len(re.findall(r"(?<!\\)&", row)) for row in rows}) == 1

    with (tmp_path / "comparisons.csv").open(newline="") as file:
        line = next(csv.DictReader(file))
    assert line["task"].startswith("'=") and f"'{NASTY}" in (line["a"], line["b"])


@pytest.mark.heavy
def test_thirty_encoders_on_a_hundred_tasks():
    write_records(made_up_records(30, 100), "results")
    start = time.process_time()
    board = slidebench.leaderboard("results", "site").board
    assert time.process_time() - start < 20
    assert sum(len(column.comparisons) for column in board.suites[0].columns) == 43_500
