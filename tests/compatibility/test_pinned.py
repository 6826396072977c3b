"""Cache keys and results that a change of the code's structure must leave as they are.

The cohorts are simulated. A new built-in spec adds a key, and no existing value is ever rewritten
unless the changelog tells users what that costs them.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import slidebench
from made_up import panel_cohort, write_table, write_task
from slidebench.cache.keys import spec_key
from slidebench.plugin.registry import Registry
from slidebench.plugin.specs import ModelSpec, ProtocolSpec

PINNED = Path(__file__).parents[1] / "stored" / "pinned"
TARGETS = [
    {"column": "label", "kind": "binary"},
    {"column": "grade", "kind": "multiclass"},
    {"column": "size", "kind": "regression"},
    {"name": "survival", "kind": "survival", "time": "months", "event": "died"},
]
DESIGNS = {
    "kfold": {"split": {"folds": 3}},
    "sites": {"split": {"folds": 3, "group": "site"}},
    "fixed": {"split": {"kind": "fixed", "column": "split"}},
    "given": {"split": {"kind": "given", "columns": ["a", "b"]}},
    "few_shot": {"split": {"kind": "few_shot", "k": [4], "draws": 2}, "targets": TARGETS[:2]},
}


def built_in_keys():
    registry = Registry.installed()
    specs = [*registry.all(ModelSpec), *registry.all(ProtocolSpec)]
    keys = {f"{spec.kind} {spec.name}": spec_key(spec) for spec in specs}
    pretrained = [spec for spec in specs if getattr(spec, "pretrain", None)]
    return keys | {f"pretraining {spec.name}": spec_key(spec.pretrain) for spec in pretrained}


def write_cohort(design):
    if design == "panel_shift":
        return panel_cohort(200)
    if design == "biomarkers":
        return panel_cohort(120, split={"folds": 3})
    random = np.random.default_rng(0)
    embedding = random.normal(size=(120, 6)).astype("float32")
    noisy = embedding + random.normal(size=embedding.shape)
    rows = [
        {
            "slide": f"slide{i}",
            "patient": f"patient{i}",
            "site": f"site{i % 6}",
            "label": int(x[0] > 0),
            "grade": "abc"[np.digitize(x[1], [-0.6, 0.6])],
            "size": round(10 + x[2], 2),
            "months": round(20 * np.exp(-x[3] / 2), 1),
            "died": int(x[4] < 0.7),
            "split": ["train", "train", "train", "val", "test"][i % 5],
            "a": "test" if i < 40 else "train",
            "b": "test" if i >= 80 else "train",
        }
        for i, x in enumerate(noisy)
    ]
    np.savez("feats.npz", slide_id=[row["slide"] for row in rows], embedding=embedding)
    write_table(rows)
    columns = {"slide": "slide", "patient": "patient", "site": "site"}
    task = {"features": {"f": "feats.npz"}, "columns": columns, "targets": TARGETS}
    task["site_effects"] = design == "kfold"
    return write_task(**task | DESIGNS[design])


def outcome_of(design):
    """What identifies each score and each cached fit, and the numbers by their names."""
    write_cohort(design)
    (record,) = slidebench.run("mean:f", "task.yaml", protocol="linear").records
    numbers = {
        f"{s.target} {s.group} {s.k} {s.metric} {s.interval} {s.n} {s.ranked} {s.design}": [
            round(value, 5) for value in (s.value, s.ci_low, s.ci_high)
        ]
        for s in record.scores
    }
    for effect in record.site_effects:
        name = f"{effect.question} {effect.target} {effect.metric}"
        numbers[name] = [round(value, 5) for value in (effect.value, effect.ci_low, effect.ci_high)]
    cached = sorted(path.relative_to("cache").as_posix() for path in Path("cache").rglob("*.h5"))
    return {"digests": record.digests, "cached": cached, "numbers": numbers}


def test_every_built_in_spec_keeps_its_key():
    assert built_in_keys() == json.loads((PINNED / "keys.json").read_text())


def test_a_built_in_builder_may_move_and_shares_its_name_with_no_other():
    registry = Registry.installed()
    uni = registry.tile_encoder("uni")
    for package, is_same in ("slidebench_plugins.elsewhere", True), ("mine", False):
        moved = uni.model_copy(update={"build": f"{package}:TimmEncoder"})
        assert (spec_key(moved) == spec_key(uni)) == is_same
    specs = [*registry.all(ModelSpec), *registry.all(ProtocolSpec)]
    specs += [spec.pretrain for spec in specs if getattr(spec, "pretrain", None)]
    builders = {spec.build for spec in specs}
    assert len({builder.partition(":")[2] for builder in builders}) == len(builders)


@pytest.mark.parametrize("design", [*DESIGNS, "biomarkers", "panel_shift"])
def test_each_design_and_kind_of_target_keeps_its_result(design):
    pinned, found = json.loads((PINNED / f"{design}.json").read_text()), outcome_of(design)
    assert (found["digests"], found["cached"]) == (pinned["digests"], pinned["cached"])
    assert list(found["numbers"]) == list(pinned["numbers"])
    for name, values in pinned["numbers"].items():
        assert found["numbers"][name] == pytest.approx(values, abs=2e-3), name
