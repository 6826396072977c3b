"""Simulated sheets whose labels are in doubt: a run stops, and its advice gives the right ones."""

import csv
import re
from pathlib import Path

import pytest
import yaml

import slidebench
from sheets import (
    DAYS,
    SLIDES,
    add_line,
    cycle,
    design,
    init,
    labels,
    refusal,
    sheet,
    spec,
    write_sheet,
    write_task,
)
from slidebench.cohort.ambiguous_labels import One, one_means
from slidebench.cohort.placeholders import doubtful_classes, doubtful_numbers, unknown_others


def survival(*events):
    rows = zip(SLIDES, DAYS, cycle(*events), strict=True)
    return {slide: [days, event] for slide, days, event in rows if event is not None}


def survival_task(status, **keys):
    write_task(targets=[{"kind": "survival", "time": "os_days"} | status], **keys)


def follow(advice):
    """Makes each edit that the advice names, in the place that it names."""
    task = yaml.safe_load(Path("task.yaml").read_text())
    edits = re.findall(
        r"(add|replace the task's|table '\w+')(?: `recode`)?(?: with)? `(recode: .*?)`", advice
    )
    assert edits
    for place, line in edits:
        owner = task["table"][place.split("'")[1]] if place.startswith("table") else task
        assert ("recode" in owner) == (place != "add")
        owner |= yaml.safe_load(line)
    Path("task.yaml").write_text(yaml.safe_dump(task))


@pytest.mark.parametrize(
    ("new_values", "taken", "refused"),
    [
        ({"WT": "0", "*": "1"}, "V600E|G12D|mutated|yes", "wild-type|negative|no|0"),
        ({"WT": "1", "*": "0"}, "V600E|mutated", "negative"),
        ({"positive": "1", "*": "0"}, "negative|no", "yes|Pos|V600E|2"),
        ({"0": "0", "*": "1"}, "1|2.5", "no|absent|0.000"),
        ({"V600E": "1", "*": "0"}, "WT|G12D", "mutated"),
        ({"WT": "0", "*": "1"}, "M1?|E746_A750delinsQP|M (G12D)", "failed x2|QC2 fail|fail2|ND 2"),
    ],
)
def test_a_star_takes_nothing_of_the_other_side(new_values, taken, refused):
    texts = f"{taken}|{refused}".split("|")
    assert unknown_others(texts, new_values) == sorted(refused.split("|"))


def test_the_line_for_a_star_makes_no_negative_positive():
    sheet(y=cycle("WT", "V600E", "negative"))
    write_task(targets=[{"column": "y", "kind": "binary", "map": {"WT": 0, "*": 1}}])
    refusal("Add `negative: null` to the `map` of the target 'y'")


@pytest.mark.parametrize(
    ("one", "names"),
    [
        (One.EVENT, "vital status (alive 0 dead 1)|Event (0: no event, 1: event)|progressed"),
        (One.EVENT, "Death (0=no, 1=yes)|Death (yes/no)|death_1yr|progression_free_survival_event"),
        (One.CENSORING, "Status (0=death, 1=survival)|vital status (dead 0, alive 1)|survived"),
        (One.CENSORING, "OScensored|OS_CNSR|OS status (1=censored)"),
        (One.UNCLEAR, "Death (0=yes, 1=no)|Censored (0=yes, 1=no)|Status (1=NED, 0=DOD)"),
        (One.UNCLEAR, "event_free|not_censored|uncensored|status (1=not dead)|status (not dead=1)"),
        (One.UNCLEAR, "dead_or_alive|survival|status (1=alive, 2=dead)|Status (0=tot, 1=lebt)"),
        (One.UNSAID, "OS|vital_status|Overall Survival Status|status (0=no, 1=yes)"),
    ],
)
def test_a_status_name_is_understood_in_full_or_not_at_all(one, names):
    assert {name: one_means(name) for name in names.split("|")} == dict.fromkeys(
        names.split("|"), one
    )


@pytest.mark.parametrize(
    ("name", "died"), [("event_free", 0), ("Death (0=yes, 1=no)", 0), ("not_censored", 1)]
)
def test_an_unclear_status_stops_under_either_key(name, died):
    sheet(os_days=DAYS, **{name: cycle(died, 1 - died, 1 - died)})
    assert "may say otherwise" in init(target="os_days").problems[0]
    for key in ("event", "censored"):
        survival_task({key: name})
        add_line(refusal("may say otherwise"), "recode", 1 - died)
        assert labels() == survival(1, 0, 0)


@pytest.mark.parametrize(("nine", "event"), [("censored", 0), (None, None), (1, 0)])
def test_a_recode_of_another_value_leaves_the_status_in_doubt(nine, event):
    sheet(os_days=DAYS, censorship=cycle(0, 1, 9))
    survival_task({"event": "censorship"}, recode={"censorship": {9: nine}})
    follow(refusal("write `censored: censorship`").partition("If it marks censoring")[2])
    assert labels() == survival(1, 0, event)


@pytest.mark.parametrize("cell", ["ND", 9])
@pytest.mark.parametrize("key", ["event", "censored"])
def test_an_unknown_status_is_offered_as_missing(key, cell):
    sheet(os_days=DAYS, censorship=cycle(0, 1, cell))
    survival_task({key: "censorship"})
    add_line(refusal(f"'{cell}' in 'censorship'"), "recode", -1)
    assert labels() == survival(1, 0, None)


def test_a_status_of_one_and_two_needs_both_named():
    sheet(os_days=DAYS, status=cycle(2, 1, 1))
    survival_task({"event": "status"})
    refusal("{1: null, 2: null}")
    survival_task({"event": "status"}, recode={"status": {2: "event"}})
    refusal("'1' in 'status'")
    survival_task({"event": "status"}, recode={"status": {2: "event", 1: "censored"}})
    assert labels() == survival(1, 0, 0)


@pytest.mark.parametrize("classes", ["LUAD|LUSC", "low|high", "Responder|Non-responder"])
@pytest.mark.parametrize("cells", ["QC fail", "no tissue", "lost|excluded", "-888|-999", "void"])
def test_placeholders_are_found_alone_and_in_pairs(classes, cells):
    assert set(doubtful_classes(f"{classes}|{cells}".split("|"))) == set(cells.split("|"))


def test_missing_dates_are_missing_and_adjacent_tissue_is_not():
    sheet(y=cycle("TUM", "NAT", "NaT", "N / A"))
    write_task(targets=[{"column": "y", "kind": "multiclass"}])
    assert list(labels().values()) == ["TUM", "NAT"] * 15


def test_small_negative_codes_are_no_ages():
    def found(*values):
        return doubtful_numbers(dict.fromkeys(map(str, values), 1))

    assert found(-2, -1, *range(30, 90)) == found(-2, -1, *range(20)) == ["-2", "-1"]
    assert found(*range(-3, 5)) == found(-8, -3, *range(500)) == []


def test_init_lists_the_classes_and_a_run_takes_no_other():
    sheet(y=cycle("Luminal", "Basal", "fehlt"))
    assert not init(target="y").problems
    assert list(spec().targets[0].map) == ["Basal", "fehlt", "Luminal"]
    Path("task.yaml").write_text(Path("task.yaml").read_text().replace(": fehlt", ": null"))
    assert list(labels().values()) == ["Luminal", "Basal"] * 20
    sheet(y=cycle("Luminal", "Basal", "offen"))
    refusal("'offen' in 'y'")


def test_a_class_without_slides_does_not_stop_inits_task():
    sheet(y=cycle("LUAD", "LUSC"))
    Path("t.csv").write_text(Path("t.csv").read_text() + "absent,SCLC\n")
    assert not init(target="y").problems
    assert slidebench.dry_run("mean:f", "task.yaml").tasks[0].units == 60


@pytest.mark.parametrize("recode", [{}, {"recode": {"A": {"LUAD": "ADC", "x": None}}}])
def test_one_line_settles_all_columns(recode):
    sheet(a=cycle("LUAD", "LUSC", "ND"), b=cycle(1, 2, 3, -999), x=["ND", *DAYS[1:]])
    kinds = {"a": "multiclass", "b": "multiclass", "x": "regression"}
    write_task(targets=[{"column": c, "kind": kind} for c, kind in kinds.items()], **recode)
    follow(refusal("in 'a'.* in 'b'.* in 'x'").partition("To keep")[0])
    outputs = [target.outputs for target in design().targets]
    assert outputs == [("ADC" if recode else "LUAD", "LUSC"), ("1", "2", "3"), ("x",)]


def test_a_table_with_its_own_recode_gets_its_own_line():
    write_sheet("u.csv", slide=[f"u{s}" for s in SLIDES], y=cycle("M", 0, "ND"))
    write_sheet("v.csv", slide=[f"v{s}" for s in SLIDES], y=cycle("ND", 1))
    sheet(y=cycle(0, 1, "ND"))
    tables = {"train": "t.csv", "u": {"file": "u.csv", "recode": {"y": {"M": 1}}}}
    write_task(table=tables | {"v": {"file": "v.csv", "recode": {"y": {"ND": 0}}}})
    follow(refusal().partition("To keep")[0])
    found = labels()
    assert [found.get(f"{t}s0{i}") for t in ("", "u", "v") for i in range(3)] == [
        *("0", "1", None),
        *("1", "0", None),
        *("0", "1", "0"),
    ]


@pytest.mark.parametrize("values", [(-1, 0, 1), (-1, 1)])
def test_minus_one_is_no_class_of_a_binary_target(values):
    sheet(y=cycle(*values))
    write_task(targets=[{"column": "y", "kind": "binary", "positive": 1}])
    refusal("'-1' in 'y' may stand for a missing value")


def test_init_takes_minus_one_for_a_loss_only_under_an_arms_name():
    sheet(y=cycle(-1, 0, 1), **{"17p": cycle(-1, 0, 1)})
    assert "'-1' in 'y'" in init(target="y").problems[0]
    assert not init(target="17p").problems
    assert list(labels().values()) == cycle("-1", "0", "1")


def test_real_arm_level_calls_are_three_classes(shared):
    file = shared / "labels/tcga_aneuploidy/TCGA-AneuploidyScore_val.csv"
    targets = [{"column": "17p", "kind": "multiclass"}]
    write_task(table=str(file), columns={"slide": "Slide"}, unit="slide", targets=targets)
    rows = csv.DictReader(file.read_text().splitlines())
    assert labels() == {row["Slide"]: row["17p"].removesuffix(".0") for row in rows if row["17p"]}


def test_the_last_visit_of_the_dead_is_not_their_death():
    pairs = list(zip(DAYS, cycle(1, 0, 0), strict=True))
    sheet(
        days_to_death=[days if dead else "'--" for days, dead in pairs],
        days_to_last_follow_up=[days - 30 * dead for days, dead in pairs],
        vital_status=cycle("Dead", "Alive", "Alive"),
    )
    survival_task({"time": "days_to_last_follow_up", "event": "vital_status"})
    (keys,) = re.findall("`(time: .*?)`", refusal("ends before 'days_to_death'"))
    survival_task(yaml.safe_load(f"{{{keys}, event: vital_status}}"))
    assert labels() == survival(1, 0, 0)
