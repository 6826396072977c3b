"""Modules, specs, dicts, DataFrames and results, as a notebook gives them."""

import rlcompleter
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import slidebench
from made_up import feature_cohort, run
from slidebench import UserError
from slidebench.models.model import Model
from slidebench.plugin.content import content_digest
from slidebench.plugin.in_python import slide_encoder_of, with_content_version

CELL = """
import torch
from torch import nn

SCALE = 1.0

def pooled(bag):
    return SCALE * bag.features.float().mean(0)

class Pool(nn.Module):
    def __init__(self, widths, shift=0.0):
        super().__init__()
        self.shift = shift

    def forward(self, bags):
        return pooled(bags[0]) + self.shift

class Projection(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.linear = nn.Linear(widths[0], 4)

    def forward(self, bags):
        return self.linear(pooled(bags[0]))
"""
FIXED = {"kind": "fixed", "column": "split"}


def notebook(cell=CELL):
    namespace = {"__name__": "__main__"}
    exec(cell, namespace)
    return namespace


def embed(encoder, **options):
    return slidebench.embed(encoder, "task.yaml", **options).embeddings


def test_the_cache_never_serves_another_module():
    feature_cohort(6)
    mean, first = embed("mean:f"), notebook()
    spec = slidebench.SlideEncoderSpec(name="mine", build=first["Pool"], version="1")
    for given in (first["Pool"], spec, {"mine:f": first["Pool"]}):
        np.testing.assert_allclose(embed(given), mean, atol=1e-6)
    np.testing.assert_allclose(embed("mine:f", plugins=[spec]), mean, atol=1e-6)
    np.testing.assert_allclose(embed({"mine[shift=1.0]": first["Pool"]}), mean + 1, atol=1e-6)
    np.testing.assert_allclose(embed(first["Pool"]([8], shift=2.0)), mean + 2, atol=1e-6)

    first["SCALE"] = 3.0
    np.testing.assert_allclose(embed(first["Pool"]), 3 * mean, atol=1e-5)
    np.testing.assert_allclose(embed(spec), 3 * mean, atol=1e-5)
    edited = notebook(CELL.replace("SCALE * bag", "-bag"))
    np.testing.assert_allclose(embed(edited["Pool"]), -mean, atol=1e-6)

    instance = edited["Projection"]([8])
    for _ in range(2):
        torch.nn.init.normal_(instance.linear.weight)
        expected = instance.linear(torch.from_numpy(-mean)).detach()
        np.testing.assert_allclose(embed(instance), expected, atol=1e-5)
    assert instance.training and instance.linear.weight.requires_grad


@pytest.mark.parametrize("more", ["", ", outputs"])
def test_a_trained_class_is_keyed_by_the_weights_that_it_loads(more):
    cell = CELL.replace("(self, widths):", f"(self, widths{more}):").replace(
        "(widths[0], 4)", "(widths[0], 2)\n        self.linear.bias.data = torch.load('bias.pt')"
    )
    kind, keys = notebook(cell)["Projection"], []
    for bias in (1.0, 2.0, 1.0):
        torch.save(torch.full([2], bias), "bias.pt")
        keys.append(Model(with_content_version(slide_encoder_of(kind, None))).key([8]))
    assert keys[0] == keys[2] != keys[1]


def test_a_digest_is_stable_only_where_all_code_can_be_followed():
    assert content_digest(notebook()["Pool"]) == content_digest(notebook("\n\n" + CELL)["Pool"])
    instances = [notebook()["Projection"]([8]) for _ in range(2)]
    instances[0].load_state_dict(instances[1].state_dict())
    assert content_digest(instances[0]) == content_digest(instances[1])
    for hidden in ("globals()['SCALE']", "__import__('my_helper').SCALE"):
        module = notebook(CELL.replace("SCALE *", f"{hidden} *"))["Pool"]
        assert content_digest(module) != content_digest(module)


@pytest.mark.heavy
def test_a_scripts_class_is_trained_and_a_second_run_is_cached():
    feature_cohort(split=FIXED)
    last = "import slidebench; slidebench.run(Projection, 'task.yaml', options={'epochs': 2})"
    Path("script.py").write_text(CELL + last)
    entries = []
    for _ in range(2):
        subprocess.run([sys.executable, "script.py"], check=True)
        entries.append(sorted(Path("cache").glob("*/predictions/*/*.h5")))
    (record,) = slidebench.load_results("results").records
    assert (record.encoder, record.protocol) == ("Projection:f", "finetune[epochs=2]")
    assert entries[0] == entries[1] != []


@pytest.mark.heavy
def test_a_dict_with_a_data_frame_is_the_task_that_its_files_are():
    rows = pd.DataFrame(feature_cohort(split=FIXED, synthetic=True)).set_index("slide")
    task = {
        "name": "<b>&mine",
        "table": rows,
        "columns": {"slide": "slide", "patient": "patient"},
        "features": {"f": Path("feats.npz")},
        "targets": [{"column": "label", "kind": "binary", "positive": np.int64(1)}],
        "split": FIXED,
        "synthetic": True,
    }
    ours, theirs = run(), slidebench.run("mean:f", task, out="others")
    assert ours.scores.drop(columns="task").equals(theirs.scores.drop(columns="task"))

    reloaded = slidebench.load_results(["results", theirs])
    assert reloaded.records == ours.records + theirs.records
    assert reloaded.predictions.equals(
        pd.concat([ours.predictions, theirs.predictions], ignore_index=True)
    )
    board = slidebench.leaderboard([ours, theirs])
    assert len(board.board.tasks) == len(slidebench.table([ours, "others"]).columns) == 2
    for page in (theirs._repr_html_(), board._repr_html_()):
        assert "<table>" in page and "SIMULATED" in page
        assert "&lt;b&gt;&amp;mine" in page and "<b>" not in page

    Path("published").mkdir()
    shutil.copy(ours.folders[0] / "result.json", "published")
    with pytest.raises(UserError, match="no predictions"):
        _ = slidebench.load_results("published").predictions
    feature_cohort(split=FIXED, synthetic=True, signal=0)
    with pytest.raises(UserError, match="A later run has replaced"):
        slidebench.figures([ours, run()], "figures")


def test_what_is_not_supported_is_a_user_error():
    feature_cohort(6, features={"f": "feats.npz", "g": "feats.npz"})
    pool = notebook()["Pool"]
    calls = {
        "not int": lambda: run(3),
        "not function": lambda: run(lambda bags: bags),
        "Name the tile encoder of Pool": lambda: run(pool),
        r"Linear takes \(in_features, out_features\)": lambda: run(torch.nn.Linear),
        "`out` must be a path": lambda: run(out=None),
        "`options` must be a dict": lambda: run(options=["epochs=2"]),
        r"bags\[0\].features": lambda: embed(
            {"mine:f": torch.nn.Sequential(torch.nn.Linear(8, 2))}
        ),
        "declared by both": lambda: run({"mean:f": pool}),
        "a file or a spec": lambda: run(plugins=[3]),
        "only a task's table": lambda: slidebench.run("mean:f", pd.DataFrame({"a": [1]})),
        "not NoneType": lambda: slidebench.run("mean:f", None),
        "dict: unknown key 'tabel'": lambda: slidebench.run("mean:f", {"tabel": "a.csv"}),
        r"task\['table'\] is a set": lambda: slidebench.run("mean:f", {"table": {1}}),
        "what `run` returned": lambda: slidebench.leaderboard([pd.DataFrame()]),
    }
    for cause, call in calls.items():
        with pytest.raises(UserError, match=cause):
            call()


def test_names_complete_on_tab():
    completer = rlcompleter.Completer({"slidebench": slidebench})
    assert completer.attr_matches("slidebench.sp") == ["slidebench.splits("]
    assert {"run", "score", "load_results", "Results"} <= set(dir(slidebench))
