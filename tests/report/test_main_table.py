"""The `table` command, and that every LaTeX table fits a page."""

import csv
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from statsmodels.stats.multitest import multipletests

import slidebench
from made_up_results import made_up_record, write_records
from slidebench.report.board.build import build_board
from slidebench.report.board.texts import as_latex
from slidebench.results.record import Tuning
from slidebench.terminal import SIMULATED

NASTY = "=1+1 <b>x</b> | *y* [z](u) `c` & 5% $m$ _i_ \\input{f} {{q}} ~#"
LEVELS = {"worst": 0.7, "near": 0.765, "same": 0.8, "mine[lr=0.1]": 0.8, "best": 0.9}
needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is absent")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    records = [
        made_up_record("lung", name, level, cohorts=["development", "CPTAC"], synthetic=False)
        for name, level in LEVELS.items()
    ]
    return write_records(records, tmp_path_factory.mktemp("results"))


def cells_of(markdown):
    """Returns each row's cells as HTML, by its first cell."""
    html = MarkdownIt().enable(["table", "strikethrough"]).render(markdown)
    rows = (re.findall(r"<t[dh]>(.*?)</t[dh]>", row) for row in html.split("<tr>")[1:])
    return {row[0]: row[1:] for row in rows}


def compile_latex(text):
    Path("table.tex").write_text(text)
    preamble = r"\documentclass{article}\usepackage{booktabs}"
    Path("paper.tex").write_text(preamble + r"\begin{document}\input{table}\end{document}")
    command = ["pdflatex", "-interaction=nonstopmode", "-draftmode", "paper.tex"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    return done.stdout


def test_holm_covers_only_the_references_comparisons_in_each_column(results):
    board = slidebench.leaderboard(results).comparisons.query("metric == 'auroc'")
    board = board[board["test"].str.contains("bootstrap") & board["task"].notna()]
    scores = slidebench.table(results, reference="mine[lr=0.1]").scores
    for cohort, pairs in board.groupby("cohort"):
        pairs = pairs[(pairs["a"] == "mine[lr=0.1]") | (pairs["b"] == "mine[lr=0.1]")]
        others = pairs["a"].where(pairs["a"] != "mine[lr=0.1]", pairs["b"])
        own = scores[scores["column"] == f"subtype, {cohort}"].set_index("encoder")
        expected = multipletests(pairs["p"], method="holm")[1]
        assert own.loc[others, "p_adjusted"].tolist() == pytest.approx(expected, rel=1e-6, abs=0)
        assert (expected < pairs["p_adjusted"]).any()
        verdicts = own["against_reference"].fillna("")
        assert verdicts[["worst", "same", "best"]].tolist() == ["worse", "", "better"]


def test_the_command_writes_names_marks_bold_and_a_caption(cli, results):
    names = "--rename mine[lr=0.1]=Ours(k=2) --rename lung=NSCLC --rename CPTAC=External"
    assert cli(f"table {results} --reference Ours(k=2) {names} --out t.md").code == 0
    text = Path("t.md").read_text()
    cells = cells_of(text)
    assert list(cells) == ["Encoder", "best", "near", "same", "worst", "Ours(k=2)"]
    assert cells["Encoder"] == [
        f"NSCLC: subtype, {c}, n = 200" for c in ("development", "External")
    ]
    s = made_up_record("lung", "best", 0.9, cohorts=["CPTAC"], synthetic=False).scores[0]
    interval = f"({s.ci_low:.3f}\N{EN DASH}{s.ci_high:.3f})"
    assert cells["best"][1] == f"<strong>{s.value:.3f}</strong>+ {interval}"
    assert re.fullmatch(r"0\.\d{3}\* \(.*\)", cells["worst"][0])
    for fact in ("AUROC", "Holm", "paired bootstrap over patients", "Worse than Ours(k=2)"):
        assert fact in text.splitlines()[0]
    assert "No difference is tested" in cli(f"table {results}").out


def test_where_lower_is_better_the_least_is_bold_and_the_greater_is_worse():
    records = [made_up_record("age", f"e{mse}", mse, metrics=["mse"], noise=0.1) for mse in (9, 4)]
    made = slidebench.table(write_records(records, "results"), reference="e4")
    cells = cells_of(made.to_markdown())
    assert "<strong>" in cells["e4"][0] and "* (" in cells["e9"][0]
    assert made.caption.startswith("MSE (lower is better)")


def test_each_k_and_group_has_a_column_and_columns_can_be_chosen(caplog):
    records = [
        made_up_record("shift", split="panel_shift", metrics=["auroc"]),
        made_up_record("few", split="few_shot", k=[4, 100]),
        made_up_record("few", "other", split="few_shot", k=[4, 100]),
    ]
    folder = write_records(records, "results")
    scores = slidebench.table(folder, encoders="mean:*").scores
    recorded = [s.value for record in (records[1], records[0]) for s in record.scores if s.ranked]
    assert scores["value"].tolist() == recorded
    assert scores.groupby(["task", "column"]).ngroups == 8
    chosen = slidebench.table(folder, tasks=["shift", "few"], k=100, reference="other")
    assert [column.task for column in chosen.columns] == ["shift"] * 3 + ["few"]
    for fact in ("cases per class", "patients on the new panel", "nothing is tested", "A dash"):
        assert fact in chosen.caption
    assert set(slidebench.table(folder, metrics="balanced_accuracy").scores["task"]) == {"few"}
    assert "Left out, for lack of balanced_accuracy: shift" in caplog.text


@pytest.mark.parametrize("suffix", ["tex", "md", "csv"])
def test_simulation_and_caveats_are_in_every_format_whatever_the_names(suffix):
    real = made_up_record(synthetic=False).model_copy(update={"caveat": "Two sites only."})
    folder = write_records([real, made_up_record("toy")], "results")
    slidebench.table(folder, f"t.{suffix}", rename={"toy": "Kidney"})
    text = Path(f"t.{suffix}").read_text()
    assert f"Kidney (simulated): {SIMULATED}" in text and "lung: Two sites only." in text
    slidebench.table(folder, f"t.{suffix}", tasks="toy")
    assert SIMULATED in Path(f"t.{suffix}").read_text()


def test_names_stay_text():
    folder = write_records([made_up_record(NASTY, name) for name in (NASTY, "b")], "results")
    made = slidebench.table(folder, "t.csv", reference=NASTY)
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(made.to_markdown())
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "strong_open", "strong_close"}
    assert NASTY in [child.content for child in inline]
    assert r"\input" not in made.to_latex()
    with Path("t.csv").open(newline="", encoding="utf-8") as file:
        header, _, last = csv.reader(file)
    assert header[1].startswith("'=") and last[0] == f"'{NASTY}"
    assert float(last[1]) == made_up_record(NASTY, NASTY).scores[0].value


def test_one_encoder_under_two_protocols_keeps_two_rows(cli):
    write_records([made_up_record(protocol=name) for name in ("linear", "knn")], "results")
    assert "several rows" in cli("table results --reference mean:uni").err
    shown = cli("table results --rename mean:uni=UNI --reference", "mean:uni (knn)").out
    assert list(cells_of(shown))[1:] == ["UNI (linear)", "UNI (knn)"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--out t.pdf", "ends in .tex, .md or .csv"),
        ("--reference bets", "Did you mean 'best'?"),
        ("--task lugn", "Did you mean 'lung'?"),
        ("--metric mse", "There is no metric 'mse'"),
        ("--k 4", "There is no k '4'"),
        ("--rename wrost=A", "Did you mean 'worst'?"),
        ("--rename mine[lr=0.1]", "no new name"),
        ("--rename best=A --rename best=B", "twice"),
        ("--rename best=worst", "would both be shown as 'worst'"),
        ("--rename CPTAC=development", "would both be shown"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(cli, results, options, message):
    out = "" if "--out" in options else "--out t.tex"
    outcome = cli(f"table {results} {options} {out}")
    assert outcome.code == 2 and message in outcome.err and not list(Path().glob("t.*"))


@needs_latex
def test_tables_with_many_columns_and_long_names_fit_the_text_width():
    names = [NASTY, "W" * 70, "ER\N{GREEK SMALL LETTER ALPHA} ≥ 1%", "[x]"]
    records = [
        made_up_record(task, name, 0.7, targets=[*names, *"abc"], metrics=["auroc"])
        for task in names[:2]
        for name in names
    ]
    main = slidebench.table(write_records(records, "results"), reference="[x]").to_latex()
    assert main.count(r"\stacked{") == 2 * 7 * 4 and r"\resizebox" not in main
    assert "Overfull" not in compile_latex(main + as_latex(build_board(records)))


@needs_latex
@pytest.mark.heavy
def test_the_public_leaderboard_fits_the_page():
    log = compile_latex(
        (Path(__file__).parents[2] / "leaderboard/site/leaderboard.tex").read_text()
    )
    assert "Overfull" not in log and "Float too large" not in log


def test_the_caption_says_in_words_how_each_row_was_fitted_and_tuned():
    def tuned(name, protocol, candidates):
        record = made_up_record(encoder=name, protocol=protocol)
        return record.model_copy(update={"tuning": Tuning(candidates=candidates, choices=[])})

    rates = [{"learning_rate": rate} for rate in (0.1, 0.2, 0.3)]
    protocol = "finetune[epochs=4,learning_rate=0.1|0.2]"
    both = [rate | {"width": width} for rate in rates[:2] for width in (8, 16)]
    records = [
        tuned("abmil", protocol, rates[:2]),
        tuned("dsmil", "finetune", rates),
        tuned("mine[width=8|16]", protocol, both),
        made_up_record(encoder="theirs", protocol="submitted"),
    ]
    folder = write_records(records, "results")
    caption = slidebench.table(folder, rename={"mine[width=8|16]": "Ours"}).caption
    assert caption.endswith(
        "Protocol: finetune for dsmil; otherwise finetune (epochs 4, learning rate 0.1 or 0.2). "
        "Chosen on validation patients inside each split: learning rate from 2 candidates for "
        "abmil; learning rate from 3 candidates for dsmil; learning rate and width from 4 "
        "candidates for Ours."
    )
    alone = slidebench.table(folder, encoders="theirs").caption
    assert "Protocol" not in alone and "Chosen" not in alone
