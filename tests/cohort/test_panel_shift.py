import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import slidebench
from made_up import COLUMNS, SPLIT, run, tsv, write_task
from made_up import panel_cohort as cohort
from slidebench.results import predictions

SPY = """
import json, pathlib, numpy as np, torch, slidebench

def note(name, entry):
    with open(name, "a") as file:
        file.write(json.dumps(entry) + "\\n")

class Encoder(torch.nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(1))

    def forward(self, bags):
        return bags[0].features[0]

class Objective(torch.nn.Module):
    def __init__(self, encoder, data):
        super().__init__()
        self.encoder = encoder
        genes = {b.gene for p in data.profiles for b in p.biomarkers}
        genes |= {gene for p in data.profiles for gene, _ in p.changes}
        note("offers", [sorted(genes), sorted({p.panel for p in data.profiles})])

    def forward(self, rows, cases):
        note("pretrained-on", [case[0].features[0, 0].item() for case in cases])
        return self.encoder.scale.square().sum()

def fit(data):
    ((fitted, _),) = data.tuning
    known = (data.labels[fitted] >= 0).sum(0).tolist()
    note("fits", [data.embeddings[:, 0].tolist(), fitted.tolist(), known, data.refit])
    return lambda x: np.full((len(x), data.labels.shape[1]), 0.5)

ENCODER = slidebench.SlideEncoderSpec(
    name="spy", build=Encoder, from_scratch=True, protocol="watch",
    pretrain=slidebench.Pretraining(build=Objective, needs_genomics=True, options={"epochs": 1}),
)
PROTOCOL = slidebench.ProtocolSpec(name="watch", build=fit)
"""


def lines(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


@pytest.mark.parametrize(
    ("split", "genes", "count"),
    [({}, ["A1", "A2", "B1"], 150), ({"pretrain": ["OLD"], "train": ["MID"]}, ["A1", "A2"], 75)],
    ids=["scenario 1", "scenario 2"],
)
def test_no_test_patient_and_no_new_gene_reaches_pretraining(split, genes, count):
    cohort(split=SPLIT | split)
    Path("spy.py").write_text(SPY)
    results = run("spy.py:f", exact=True)
    marks = np.load("feats.npz")["embedding"][:, 0, 0].astype("float32").tolist()
    patient_of = {mark: f"p{i:03}" for i, mark in enumerate(marks)}
    tested = set(results.predictions.unit)
    assert lines("offers") == [[genes, sorted((SPLIT | split)["pretrain"])]]
    pretrained = {patient_of[mark] for batch in lines("pretrained-on") for mark in batch}
    assert len(pretrained) == count and len(tested) == 45 and not pretrained & tested
    draws = []
    whole, halves = lines("fits")[:4], lines("fits")[4:]
    assert len(halves) == 16 and all(set(half[0]) < set(whole[3][0]) for half in halves)
    for (seen, fitted, known, refit), k in zip(whole, [3, 3, 40, 40], strict=True):
        assert not {patient_of[mark] for mark in seen} & tested and not refit
        assert len(seen) == 150 + k + 45 and known == [150 + k, 150 + k, 75 + k, k, k]
        draws.append({seen[row] for row in fitted})
    assert draws[0] < draws[2] and draws[1] < draws[3] and draws[0] != draws[1]
    assert results.records[0].targets[0].groups["out-of-distribution"] == [3, 4]


def test_scores_follow_from_the_predictions(cli):
    cohort()
    results = run()
    table = results.predictions.astype({"label": int, "predicted": int})
    new = table[(table.k == 40) & table.target.str.startswith("C")].groupby(["fold", "target"])
    expected = {
        "auroc": np.mean([roc_auc_score(t.label, t.score) for _, t in new]),
        "balanced_accuracy": np.mean(
            [balanced_accuracy_score(t.label, t.predicted) for _, t in new]
        ),
    }
    scores = results.scores.query("k == 40 and group == 'out-of-distribution'")
    assert dict(zip(scores.metric, scores.value, strict=True)) == pytest.approx(expected)
    assert expected["auroc"] > 0.9 and (scores.ci_low < scores.value).all()
    assert all(text in repr(results) for text in ("out-of-distribution", "k=40", "95% CI"))
    assert " ± " in results.table(paper_statistics=True) and " ± " not in repr(results)


def test_millions_of_predictions_go_to_hdf5(monkeypatch):
    cohort()
    in_csv = run().predictions
    monkeypatch.setattr(predictions, "MAX_CSV_ROWS", 10)
    results = run()
    assert {file.suffix for file in results.folders[0].glob("predictions.*")} == {".h5"}
    assert results.predictions.score.tolist() == pytest.approx(in_csv.score.tolist())
    assert (
        results.predictions.drop(columns="score")
        .astype(str)
        .equals(in_csv.drop(columns="score").astype(str))
    )


@pytest.mark.parametrize("encoder", ["mean:f", "agata:f"])
def test_shuffled_labels_score_at_chance(encoder):
    split = SPLIT | {"k": [40], "draws": 1, "val": 0.1, "test": 0.8}
    cohort(800, mutated=np.random.default_rng(1).permutation, split=split)
    options = {"epochs": 2, "min_batches": 1, "learning_rate": 1e-4} if encoder == "agata:f" else {}
    scores = run(encoder, options=options).scores.query("group == 'all'")
    assert np.abs(scores.value - 0.5).max() < 0.05


def test_a_biomarker_with_no_training_positive_stays_in_at_chance():
    cohort(split=SPLIT | {"k": [1], "draws": 3})
    (record,) = run().records
    for scores in record.biomarker_scores:
        assert [draw[3:] for draw in scores.values] == [[0.5, 0.5]] * 3


def test_a_stratum_brings_a_baseline_and_scores_within_it():
    cohort(columns=COLUMNS | {"stratum": "type"})
    probe, baseline = run().records
    areas = {scores.metric: scores.values[0] for scores in baseline.biomarker_scores}
    assert baseline.encoder == "stratum-only" and baseline.targets == probe.targets
    assert areas["auroc"][0] == 1 and areas["auroc_within_stratum"] == [None, 0.5, 0.5, 0.5, 0.5]


def test_exomes_get_simulated_panels():
    shares = {"OLD": 1, "MID": 1, "NEW": 2}
    cohort(matrix=False, split=SPLIT | {"simulated_panels": shares})
    (record,) = run().records
    assert "The panels of 300 exomes are simulated by masking." in record.notes
    assert abs(record.targets[0].test_sizes[0] - 45) < 8


def test_a_patient_on_two_panels_counts_once_as_new():
    cohort()
    for name in ("labels.csv", "study/data_clinical_sample.txt"):
        Path(name).write_text(Path(name).read_text().replace("p000", "p002"))
    excluded = run().excluded
    assert excluded[["slide", "reason"]].values.tolist() == [
        ["slide000", "another sample stands for the patient"]
    ]


def test_biomarkers_in_cross_validation():
    cohort(split={"folds": 3})
    scores = run().scores
    assert scores.n.tolist() == [300, 300] and scores.value.min() > 0.85


def test_with_a_data_folder_nothing_falls_back(cli, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "empty")
    outcome = cli("run --encoder elf --task msk_ood --data .")
    missing = ("msk_ood/slides.csv", "msk_ood/study", "msk_ood/slides ", "- elf:", "- uni:")
    assert outcome.code == 2 and all(text in outcome.err for text in missing)


def test_without_one_the_task_and_encoder_are_named_for_what_they_are():
    from slidebench.cache.store import Cache
    from slidebench.evaluation.encoders import Resolver
    from slidebench.tasks.loading import load_task

    resolver = Resolver(Cache())
    task = load_task("msk_ood", resolver.registry, None, resolver.cache)
    assert (task.spec.name, task.spec.synthetic) == ("msk_ood_simulated", True)
    assert resolver.encoders(["elf"], task)[0].name == "elf-scratch:resnet18-112+resnet50-112"


def test_panel_names_match_in_any_case_and_the_seed_keeps_the_test_set():
    cohort()
    first = run()
    cohort(split=SPLIT | {"pretrain": ["old", "Mid"], "new": "new"})
    assert run().records[0].targets == first.records[0].targets
    assert set(run(seed=1).predictions.unit) == set(run().predictions.unit)


def test_a_wider_copy_number_assay_does_not_get_round_k():
    truth = cohort()
    matrix = Path("study/data_gene_panel_matrix.txt")
    header, *rows = matrix.read_text().splitlines()
    matrix.write_text(f"{header}\tcna\n" + "".join(f"{row}\tNEW\n" for row in rows))
    samples = [f"s{i:03}" for i in range(300)]
    tsv("data_cna.txt", [("Hugo_Symbol", *samples), ("C1", *map(str, 2 * truth[:, 3]))])
    Path("spy.py").write_text(SPY)
    run(plugins=["spy.py"], protocol="watch")
    assert set(lines("fits")[0][2][-6:]) <= {0, 3}


def test_weights_that_saw_the_new_panels_labels_are_refused():
    cohort()
    tested = set(run().predictions.unit)
    header, *rows = Path("labels.csv").read_text().splitlines()
    Path("rest.csv").write_text(
        "\n".join([header, *(r for r in rows if r.split(",")[1] not in tested)])
    )
    keys = {"features": {"f": "feats.npz"}, "columns": COLUMNS, "genomics": "study"}
    write_task("rest.yaml", table="rest.csv", targets=None, **keys)
    slidebench.pretrain("marble-multihot:f", "rest.yaml", "m.safetensors", options={"epochs": 1})
    with pytest.raises(slidebench.UserError, match="trained on 105 of the patients"):
        run("marble-multihot:f", weights={"marble-multihot": "m.safetensors"})


def test_by_default_noise_wins_few_biomarkers():
    cohort(split=SPLIT | {"draws": 5})
    names = np.load("feats.npz")["slide_id"]
    for seed in range(4):
        noise = np.random.default_rng(seed).normal(size=(len(names), 8)).astype("float32")
        np.savez(f"noise{seed}.npz", slide_id=names, embedding=noise)
    task = yaml.safe_load(Path("task.yaml").read_text())
    features = {f"n{seed}": f"noise{seed}.npz" for seed in range(4)}
    Path("task.yaml").write_text(yaml.safe_dump(task | {"features": features}))
    results = slidebench.run([f"mean:{name}" for name in features], "task.yaml")
    called = []
    for paper_statistics in (False, True):
        found = slidebench.leaderboard(results, paper_statistics=paper_statistics).biomarkers
        found = found.query("group == 'all' and metric == 'auroc'")
        called.append((found.better + found.worse).mean())
        assert found.test.str.contains("MARBLE").eq(paper_statistics).all()
    assert round(called[0], 9) <= 0.05 and called[1] > 0.3
