import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import slidebench
from devices import DEVICES
from made_up import FIXED, feature_cohort, write_table, write_task
from slidebench.features.bags import StoredBag
from slidebench.plugin.interface import Schedule
from slidebench.training import loop
from slidebench.training.cases import BagStore, StoredCases
from slidebench.training.context import TrainContext
from slidebench.training.loop import Trainer


class Source:
    name = "made-up"

    def __init__(self, tiles):
        self.reads = 0
        self.bags = [np.random.default_rng(i).normal(size=(n, 4)) for i, n in enumerate(tiles)]

    def load(self, slide):
        self.reads += 1
        return StoredBag(self.bags[int(slide)])


class Regression(nn.Module):
    def __init__(self, dropout=0.0, fail_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Dropout(dropout), nn.Linear(4, 1))
        self.fail_at, self.sizes = fail_at, []

    def forward(self, rows, cases):
        self.sizes += [len(case[0].features) for case in cases]
        pooled = torch.stack([case[0].features.mean(0) for case in cases])
        return (self.layers(pooled)[:, 0] - rows / 10).square().mean()

    def after_step(self, progress):
        if self.fail_at and progress > self.fail_at:
            raise KeyboardInterrupt


def trainer(model, tiles=(3,) * 12, budget=10**9, snapshot=None, **schedule):
    store = BagStore([Source(tiles)], False, torch.float32, budget)
    cases = StoredCases(store, [(str(i),) for i in range(len(tiles))], np.array(tiles))
    context = TrainContext(torch.device("cpu"), torch.float32, 0, snapshot)
    schedule = Schedule(**{"epochs": 6, "learning_rate": 0.1} | schedule)
    return Trainer(model, cases, np.arange(len(tiles)), schedule, context, is_additive=True)


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def test_a_batch_in_pieces_trains_as_plain_adamw_does():
    ours = trainer(Regression(), tiles=(3000, 10, 2500, 5000, 1))
    ours.train("test")
    model, bags = Regression(), ours.cases.store.sources[0].bags
    layer = model.layers[1]
    groups = [{"params": [layer.weight]}, {"params": [layer.bias], "weight_decay": 0}]
    optimiser = torch.optim.AdamW(groups, weight_decay=0.05)
    pooled = torch.tensor(np.array([bag.mean(0) for bag in bags]), dtype=torch.float32)
    for step in range(6):
        for group in optimiser.param_groups:
            group["lr"] = 0.1 * (1 + np.cos(np.pi * (step + 0.5) / 6)) / 2
        optimiser.zero_grad()
        (layer(pooled)[:, 0] - torch.arange(5) / 10).square().mean().backward()
        optimiser.step()
    assert torch.allclose(weights(ours.objective), weights(model), atol=1e-4)


def test_early_stopping_returns_to_the_best_epoch():
    model, scores, seen = Regression(), iter([1, 3, 2, 2, 9, 9]), []

    def validate():
        seen.append(weights(model))
        return next(scores)

    assert trainer(model, patience=2).train("test", validate).best_epoch == 2
    assert len(seen) == 4 and torch.equal(weights(model), seen[1])


def test_progress_and_the_report_give_each_epochs_loss(monkeypatch, caplog):
    monkeypatch.setattr("slidebench.terminal._LOG_EVERY_S", -1)
    monkeypatch.setattr("slidebench.terminal.log.propagate", True)
    caplog.set_level("INFO", "slidebench")
    still = trainer(model := Regression(), learning_rate=1e-12, batch_size=4, patience=None)
    scores = iter([1, 3, 2, 2, 9, 4])
    report = still.train("test", lambda: next(scores))
    loss = model(torch.arange(12), [still.cases.load(row) for row in range(12)]).item()
    assert report.train_losses == pytest.approx([loss] * 6)
    assert (report.best_epoch, report.validation_score, report.parameters) == (6, 4, 5)
    assert f"test: 2 of 6 loss {loss:#.3g}, validation 3.00" in caplog.text


def test_an_interrupted_training_resumes_to_the_same_weights(monkeypatch):
    monkeypatch.setattr(loop, "SNAPSHOT_EVERY_S", 0)
    report = trainer(clean := Regression(0.3), batch_size=4).train("test")
    with pytest.raises(KeyboardInterrupt):
        trainer(Regression(0.3, fail_at=0.6), batch_size=4, snapshot=Path("s.pt")).train("test")
    again = trainer(resumed := Regression(0.3), batch_size=4, snapshot=Path("s.pt")).train("test")
    assert again == report
    assert len(resumed.sizes) == 3 * 12 and torch.equal(weights(resumed), weights(clean))


class TwoLayers(Regression):
    """Decayed and undecayed parameters take turns, beside a frozen layer and an unused one."""

    def __init__(self, fail_at=None):
        super().__init__(fail_at=fail_at)
        frozen = nn.Linear(4, 4).requires_grad_(False)
        self.unused = nn.Linear(2, 2)
        self.layers = nn.Sequential(frozen, nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))


def test_a_stored_snapshot_resumes_to_the_weights_that_its_release_reached():
    """The snapshot was taken after three epochs of six, by the release before torch's AdamW."""
    stored = Path(__file__).parents[1] / "stored/snapshot-v1"
    snapshot = Path(shutil.copy(stored / "snapshot.pt", "s.pt"))
    report = trainer(resumed := TwoLayers(), batch_size=4, snapshot=snapshot).train("test")
    assert [loss is None for loss in report.train_losses] == [True] * 3 + [False] * 3
    assert len(resumed.sizes) == 3 * 12
    torch.testing.assert_close(resumed.state_dict(), load_file(stored / "finished.safetensors"))


def test_a_cohort_larger_than_memory_streams_to_the_same_weights():
    roomy, tight = trainer(Regression()), trainer(Regression(), budget=2 * 3 * 4 * 4)
    for trained in (roomy, tight):
        trained.train("test")
    assert [trained.cases.store.sources[0].reads for trained in (roomy, tight)] == [12, 2 + 6 * 10]
    assert torch.equal(weights(roomy.objective), weights(tight.objective))


def test_tiles_are_capped_in_training_only():
    capped = trainer(Regression(), tiles=(50, 2), max_tiles=5)
    capped.train("test")
    assert set(capped.objective.sizes) == {5, 2}
    sizes = capped.context.apply(
        lambda b: torch.tensor([len(c[0].features) for c in b]), capped.cases
    )
    assert sizes.tolist() == [50, 2]


def needle_cohort():
    """One tile in twenty gives the label away, and the others drown it in a mean."""
    rows = feature_cohort(150, split=FIXED)[::2]
    random = np.random.default_rng(0)
    bags = random.normal(size=(150, 20, 8)) * [0.1, 1, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1]
    bags[:, 0, :2] = [[4, 2 * row["label"] - 1] for row in rows]
    np.savez("feats.npz", slide_id=[row["slide"] for row in rows], embedding=bags)
    write_table(rows)
    return rows


QUICK = {"learning_rate": 3e-3, "epochs": 15, "min_batches": 8}


@pytest.mark.parametrize("device", DEVICES)
def test_attention_finds_what_a_mean_cannot(device):
    needle_cohort()
    scores = slidebench.run(["abmil:f", "mean:f"], "task.yaml", options=QUICK, device=device).scores
    abmil, mean = scores[scores.metric == "auroc"].value
    assert abmil > 0.9 and mean < 0.8


def test_finetuning_never_sees_test_labels(monkeypatch):
    rows = needle_cohort()
    options = QUICK | {"epochs": 2}
    before = slidebench.run("agata:f", "task.yaml", options=options).predictions
    monkeypatch.setenv("SLIDEBENCH_CACHE", "another-cache")
    write_table([r | {"label": 1 - r["label"]} if r["split"] == "test" else r for r in rows])
    after = slidebench.run("agata:f", "task.yaml", options=options).predictions
    assert before.score.tolist() == after.score.tolist()


@pytest.mark.heavy
def test_a_spatial_encoder_trains_on_patients_with_several_slides():
    import h5py

    rows = feature_cohort(10, split=FIXED, features={"f": "bags"})
    Path("bags").mkdir()
    for i, row in enumerate(rows):
        with h5py.File(f"bags/{row['slide']}.h5", "w") as file:
            file["features"] = np.random.default_rng(i).normal(size=(3 + i % 2, 8))
            file["coords"] = [[256 * x, 0] for x in range(3 + i % 2)]
    results = slidebench.run(
        "titan-like:f", "task.yaml", options=QUICK | {"epochs": 1, "min_batches": 1}
    )
    assert results.predictions.score.between(0, 1).tolist() == [True, True]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --encoder abmil:f --protocol linear", "random weights"),
        ("run --encoder marble:f", "has none. Add `genomics:`"),
        ("run --encoder abmil:f --set epochs=0 --dry-run", "epochs"),
        ("embed --encoder elf-scratch:f --out e.h5", "slidebench pretrain"),
        ("pretrain --encoder mean:f --out e.safetensors", "no pretraining"),
    ],
)
def test_what_cannot_work_is_refused(line, message, cli):
    feature_cohort()
    outcome = cli(f"{line} --task task.yaml")
    assert outcome.code == 2 and message in outcome.err


PRETRAIN = "pretrain --encoder elf-scratch:f --task task.yaml --out elf.safetensors --set epochs=2"


def test_pretrained_weights_load_as_elf_and_remember_their_patients(cli):
    needle_cohort()
    assert "on 90 units" in cli(PRETRAIN).out
    assert b"patient-0" not in Path("elf.safetensors").read_bytes()
    line = "run --encoder elf:f --task task.yaml --weights elf=elf.safetensors --json"
    inline = cli("run --encoder elf-scratch:f --task task.yaml --set epochs=2 --json").json
    assert cli(line).json["scores"][0]["value"] == inline["scores"][0]["value"]
    write_task(features={"f": "feats.npz"})
    refused = cli(line)
    assert refused.code == 2 and "trained on 90 of the patients" in refused.err


def test_a_checkpoint_knows_slides_that_it_saw_under_no_patient(cli):
    rows = needle_cohort()
    write_table([{"slide": row["slide"], "label": 0} for row in rows])
    write_task(features={"f": "feats.npz"}, columns={"slide": "slide"}, synthetic=True)
    assert "SIMULATED" in cli(PRETRAIN).out
    needle_cohort()
    refused = cli("run --encoder elf:f --task task.yaml --weights elf=elf.safetensors")
    assert refused.code == 2 and "trained on 30 of the patients" in refused.err


def test_two_processes_train_as_one_does():
    """The loss contrasts all of a batch, so it needs both the gathering and the averaging.
    A process fails if its group is still alive when it exits."""
    needle_cohort()
    Path("pairs.py").write_text(
        """
import atexit, os, weakref, torch, slidebench
from slidebench_plugins.slide_encoders.layers import info_nce

class Encoder(torch.nn.Linear):
    def __init__(self, widths):
        super().__init__(widths[0], 4)

class Objective(torch.nn.Module):
    def __init__(self, encoder, data):
        super().__init__()
        self.encoder = encoder
        if torch.distributed.is_initialized():
            group = weakref.ref(torch.distributed.group.WORLD)
            atexit.register(lambda: group() is None or os._exit(3))

    def forward(self, rows, cases):
        pairs = self.encoder(torch.stack([case[0].features[1:3] for case in cases]))
        return info_nce(pairs, pairs.flip(1), 0.5).sum()

SPEC = slidebench.SlideEncoderSpec(
    name="pairs", build=Encoder, from_scratch=True,
    pretrain=slidebench.Pretraining(
        build=Objective,
        options={"epochs": 3, "batch_size": 30, "learning_rate": 0.05, "patience": None},
    ),
)
"""
    )
    slidebench.pretrain("pairs.py:f", "task.yaml", "one.safetensors", exact=True, device="cpu")
    torchrun("pretrain --encoder pairs.py:f --task task.yaml --out two.safetensors --exact")
    one, two = load_file("one.safetensors"), load_file("two.safetensors")
    assert torch.allclose(one["weight"], two["weight"], atol=1e-4)


@pytest.mark.heavy
def test_elf_pretrains_on_two_processes():
    needle_cohort()
    torchrun(PRETRAIN)
    weights = {"elf": "elf.safetensors"}
    assert np.isfinite(slidebench.embed("elf:f", "task.yaml", weights=weights).embeddings).all()


def torchrun(line):
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, *f"{launch} -m slidebench {line} --device cpu".split()]
    subprocess.run(command, check=True, timeout=200)
