import warnings

import numpy as np
import pytest
import torch
from torch import nn

import slidebench
from devices import DEVICES, needs_cuda
from made_up import feature_cohort
from slidebench.evaluation import shared_bags
from slidebench.features.bags import StoredBag
from slidebench.plugin.interface import Schedule
from slidebench.results.models import KeptModels
from slidebench.training import cases as cases_module
from slidebench.training import context as context_module
from slidebench.training.cases import BagStore, StoredCases
from slidebench.training.context import TrainContext
from slidebench.training.loop import Trainer
from slidebench_plugins.slide_encoders.abmil import Abmil

TILES = np.array([5, 9, 3, 7, 4, 8, 6, 2])
BYTES = 16 * int(TILES.sum())


class Source:
    reads = 0

    def load(self, slide):
        self.reads += 1
        return StoredBag(np.random.default_rng(slide).normal(size=(TILES[slide], 4)))


class Objective(nn.Module):
    def __init__(self, works_in_place=False):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.works_in_place = Abmil([4], 8, 4, 0.25), works_in_place

    def forward(self, rows, cases):
        for (bag,) in cases if self.works_in_place else ():
            bag.features.mul_(2)
        return (self.encoder.forward_batch(cases).sum(1) - rows).square().mean()


def trainer(device, budget, device_budget, works_in_place=False, **schedule):
    store = BagStore([Source()], False, torch.float32, budget, device_budget)
    cases = StoredCases(store, [(row,) for row in range(len(TILES))], TILES)
    context = TrainContext(torch.device(device), torch.float32, 0)
    schedule = Schedule(**{"epochs": 3, "batch_size": 2, "learning_rate": 0.1} | schedule)
    return Trainer(Objective(works_in_place), cases, np.arange(len(TILES)), schedule, context, True)


def losses(*arguments, **options):
    return trainer(*arguments, **options).train("test").train_losses


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"max_tiles": 4}, {"works_in_place": True}])
def test_where_bags_are_kept_changes_no_result(device, options):
    read_each_time = losses(device, 0, 0, **options)
    for budgets in [(BYTES, 0), (0, BYTES), (BYTES, BYTES), (BYTES // 3, BYTES // 2)]:
        assert losses(device, *budgets, **options) == read_each_time


@pytest.mark.parametrize("device", DEVICES)
def test_bags_on_the_device_are_read_once_and_need_no_thread(device, monkeypatch):
    held = trainer(device, 0, BYTES)
    monkeypatch.setattr(context_module, "map_ahead", None)
    held.train("test")
    assert held.cases.store.sources[0].reads == len(TILES)
    assert held.cases.nearest(0)[0].features.device.type == device
    assert held.cases.load(0)[0].features.is_cpu


@needs_cuda
def test_no_step_waits_for_the_gpu():
    held = trainer("cuda", 0, BYTES, max_tiles=6)
    held.train("test")
    optimiser = held._optimiser()
    held._epoch(optimiser, 0, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            held._epoch(optimiser, 1, 2)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [(w.filename, w.lineno) for w in caught if "called a synchronizing" in str(w.message)]
    assert 1 <= len(waits) <= 2, waits  # The epoch's loss is read at its end.


QUICK = {"epochs": 2, "min_batches": 2, "learning_rate": 1e-3, "width": 8, "gate_width": 4}


def test_folds_seeds_candidates_and_encoders_read_each_bag_once(monkeypatch):
    feature_cohort(20, split={"folds": 2})
    read, views_of = [], cases_module.views_of
    monkeypatch.setattr(
        cases_module,
        "views_of",
        lambda slides, *rest: read.append(slides) or views_of(slides, *rest),
    )
    encoders, tune = ["abmil:f", "abmil[dropout=0.5]:f"], {"weight_decay": [0, 0.1]}
    slidebench.run(encoders, "task.yaml", seed=[0, 1], options=QUICK | {"epochs": 1}, tune=tune)
    real = [slides for slides in read if slides[0].startswith("slide-")]
    assert len(real) == len(set(real)) == 20


@pytest.mark.parametrize("device", DEVICES)
def test_a_fit_that_runs_out_of_memory_gives_up_the_bags_and_ends_alike(device, monkeypatch):
    feature_cohort(20, split={"folds": 2})
    monkeypatch.setattr(shared_bags, "_budgets", lambda *_: (10**9, 10**9))
    expected = slidebench.run("abmil:f", "task.yaml", options=QUICK, device=device).predictions
    step, failures = Trainer._step, []

    def short_of_memory(self, optimiser, number, steps):
        if number == 2 and self.cases.store._on_device.budget:
            failures.append(number)
            raise torch.OutOfMemoryError
        step(self, optimiser, number, steps)

    monkeypatch.setattr(Trainer, "_step", short_of_memory)
    monkeypatch.setenv("SLIDEBENCH_CACHE", "another-cache")
    found = slidebench.run("abmil:f", "task.yaml", out="other", options=QUICK, device=device)
    assert failures == [2] and found.predictions.score.tolist() == expected.score.tolist()
    assert len(KeptModels.read(found.folders[0]).targets[0].models) == 2
