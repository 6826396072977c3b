"""What someone who has `result.json` and the patients' IDs can learn."""

import json
import stat
from pathlib import Path

import numpy as np
import pytest

import slidebench
from made_up import FIXED, feature_cohort, run, write_table
from slidebench.cache.keys import key_of
from slidebench.results.resamples import Resamples
from slidebench.stats.intervals import patient_resamples


def explained(score, counts):
    """The share of the replicates' variance that a regression on these resamples explains."""
    values = np.array(score.replicates) - np.mean(score.replicates)
    counts = counts - counts.mean(axis=0)
    residuals = values - counts @ np.linalg.lstsq(counts, values, rcond=None)[0]
    return 1 - residuals.var() / values.var()


def test_replicates_cannot_be_solved_without_the_labels(monkeypatch):
    drawn, make = [], Resamples.of.__func__
    monkeypatch.setattr(
        Resamples, "of", classmethod(lambda *a, **k: drawn.append(make(*a, **k)) or drawn[-1])
    )
    rows = feature_cohort(250, split=FIXED)
    results = run()
    score = results.records[0].scores[0]
    assert explained(score, drawn[0].counts) > 0.9

    patients = sorted({row["patient"] for row in rows if row["split"] == "test"})
    published = [score.resamples, score.design, score.patients, key_of(patients)]
    for seed in (int(digest[:8], 16) for digest in published):
        assert explained(score, np.concatenate([*patient_resamples(50, seed)])) < 0.1
    text = (results.folders[0] / "result.json").read_text()
    assert drawn[0].secret.hex()[:8] not in text

    # Someone who has every ID, every training label and all but one test label fails too.
    write_table([r | {"label": 1 - r["label"]} if r["patient"] == patients[0] else r for r in rows])
    run()
    assert explained(score, drawn[-1].counts) < 0.1


def test_records_made_apart_are_still_paired(monkeypatch, tmp_path):
    feature_cohort(250, split=FIXED)
    run(out="here")
    monkeypatch.setenv("SLIDEBENCH_KEY", "somebody else's")
    monkeypatch.setenv("SLIDEBENCH_CACHE", str(tmp_path / "other"))
    run("max:f", out="there")
    board = slidebench.leaderboard(["here", "there"], check=True).board
    (suite,) = board.suites
    assert suite.test == "paired bootstrap over patients and half-samples"
    a, b = (result.record.scores[0] for result in board.tasks["task"].results)
    assert a.resamples == b.resamples and np.corrcoef(a.replicates, b.replicates)[0, 1] > 0.4


def test_labels_few_enough_to_try_need_the_users_own_key(monkeypatch, tmp_path):
    feature_cohort(18)
    monkeypatch.delenv("SLIDEBENCH_KEY")
    monkeypatch.setattr(
        "slidebench.results.resamples.user_config_path", lambda name: tmp_path / "config"
    )
    first, again = run().records[0], run().records[0]
    key = tmp_path / "config" / "key"
    assert first.scores == again.scores and stat.S_IMODE(key.stat().st_mode) == 0o600

    monkeypatch.setenv("SLIDEBENCH_KEY", "a guess")
    guessed = run().records[0]
    for name in ("design", "resamples", "patients"):
        assert getattr(guessed.scores[0], name) != getattr(first.scores[0], name)
    assert guessed.digests["design"] != first.digests["design"]
    assert guessed.scores[0].value == first.scores[0].value

    monkeypatch.setenv("SLIDEBENCH_KEY", key.read_text())
    assert run().records[0].scores == first.scores


def test_a_rare_target_beside_common_ones_has_no_digest_of_its_own(monkeypatch):
    targets = [{"column": name, "kind": "binary"} for name in ("label", "rare")]
    rows = feature_cohort(100, targets=targets, site_effects=False)
    write_table([row | {"rare": int(i < 10)} for i, row in enumerate(rows)])
    results = run()
    plain = json.loads((results.folders[0] / "request.json").read_text())["designs"]
    text = (results.folders[0] / "result.json").read_text()
    assert [digest in text for digest in plain] == [True, False]
    # Nor does the common target make the rare one's resamples safe without a key.
    monkeypatch.setenv("SLIDEBENCH_KEY", "a guess")
    assert run().records[0].scores[1].resamples != results.records[0].scores[1].resamples


@pytest.mark.parametrize("classes", [["common", "Erdheim-Chester"], ["a", "Erdheim-Chester", "z"]])
def test_a_rare_class_is_named_only_in_private_files(classes):
    kind = {"kind": "multiclass"} if classes[2:] else {"kind": "binary", "positive": classes[1]}
    rows = feature_cohort(60, split={"folds": 3}, targets=[{"column": "label"} | kind])
    others = classes[::2]
    names = [classes[1]] * 3 + [others[i % len(others)] for i in range(57)]
    write_table([row | {"label": names[i // 2]} for i, row in enumerate(rows)])
    results = run()
    assert results.records[0].targets[0].outputs == [classes[0], "rare class 2", *classes[2:]]
    assert "Erdheim" not in (results.folders[0] / "result.json").read_text()
    (figure,) = slidebench.figures(results, "figures", kinds="confusion", formats="svg")
    assert "private" in figure.parts and "Erdheim" in Path(figure).read_text()
