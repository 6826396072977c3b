"""A task's own tables: scores, biomarkers and site effects."""

from collections.abc import Iterator
from typing import Final

from slidebench.cohort.questions import title_of
from slidebench.grouping import grouped
from slidebench.report.board.layout import Table, number, with_interval
from slidebench.report.board.model import MARKS, Column, Task
from slidebench.report.p_values import p_text
from slidebench.stats.paired import LEVEL

_SITE_QUESTIONS: Final = ("sites mixed", "sites held out", "label from site")


def task_tables(task: Task) -> Iterator[Table]:
    by_target = grouped(task.columns, lambda column: (column.target, column.title)).values()
    for lots in grouped(by_target, lambda own: tuple(c.metric for c in own)).values():
        yield _scores(task, [sorted(own, key=lambda column: not column.ranked) for own in lots])
    yield from _biomarkers(task)
    yield from _sites(task)


def _scores(task: Task, targets: list[list[Column]]) -> Table:
    """Each target has a column for each metric, the ranked one first."""
    lines, tests, seen = [], set[str](), set[str]()
    for columns in targets:
        ranked = columns[0]
        against = {each.b: each for each in ranked.comparisons if each.a == ranked.entries[0].row}
        tests |= {each.test for each in against.values()}
        cells = {
            f"{c.metric} (95% CI)": {
                e.row: with_interval(e.value, e.ci_low, e.ci_high, c.definition) for e in c.entries
            }
            for c in columns
        }
        for entry in ranked.entries:
            mark, test = entry.contamination, against.get(entry.row)
            line = {"Target": ranked.title, "n": str(ranked.n), "Encoder": entry.row}
            line |= {name: by_row.get(entry.row, "") for name, by_row in cells.items()}
            line["Group"] = entry.letters if against else ""
            line["Holm p against the best"] = p_text(test.p_adjusted) if test else ""
            lines.append(line | {"Contamination": f"{mark.state} {MARKS[mark.state]}".strip(" ?")})
            if mark.state == "seen":
                seen.add(mark.reason)
    tested = f"Groups and p: {' or '.join(sorted(tests))} on {targets[0][0].metric}."
    tested += " Holm's correction is within each target, not across them." * (len(targets) > 1)
    notes = [
        tested if tests else "",
        f"{MARKS['seen']} {'; '.join(sorted(seen))}." if seen else "",
        task.caveat,
    ]
    return Table.of(task.title, lines, task.synthetic, notes)


def _biomarkers(task: Task) -> Iterator[Table]:
    """The layout of the MARBLE paper's Table 4."""
    for (metric, group), own in grouped(task.biomarkers, lambda c: (c.metric, c.group)).items():
        lines: dict[frozenset[str], dict[str, str]] = {}
        for each in own:
            line = lines.setdefault(frozenset((each.a, each.b)), {"A": each.a, "B": each.b})
            shares = [each.better, each.worse][:: 1 if line["A"] == each.a else -1]
            for verdict, share in zip(("A better", "A worse"), shares, strict=True):
                line[f"k={each.k}: " * bool(each.k) + verdict] = f"{100 * share:.1f}"
        note = (
            f"Per cent of {len(own[0].biomarkers)} biomarkers at p < {LEVEL}, unadjusted "
            f"({own[0].test}). Nothing is ranked by these."
        )
        title = f"{task.title}: {metric} by biomarker, {group}"
        yield Table.of(title, list(lines.values()), task.synthetic, [note])


def _sites(task: Task) -> Iterator[Table]:
    lines = []
    for result in task.results:
        metrics = result.record.metrics
        for own in result.site_effects_by_target():
            first, site = own[0], None if own[-1].target else own[-1]
            found = {
                e.question: with_interval(e.value, e.ci_low, e.ci_high, metrics[e.metric])
                for e in own
            }
            line = {"By": first.column, "Target": title_of(str(first.target), first.group)}
            line |= {"Encoder": result.row, "Metric": first.metric}
            line |= {name.capitalize(): found.get(name, "") for name in _SITE_QUESTIONS}
            told = (
                f"{number(site.value, metrics[site.metric])} ({site.sites} sites)" if site else ""
            )
            lines.append(line | {"Site from embedding, AUROC": told})
    if lines:
        lines.sort(key=lambda line: (line["By"], line["Target"]))
        yield Table.of(f"{task.title}: site effects", lines, task.synthetic)
