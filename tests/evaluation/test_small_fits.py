from types import SimpleNamespace

import numpy as np
import pytest
import torch

import slidebench
from made_up import FIXED, feature_cohort, write_table
from slidebench.evaluation import small_fits
from slidebench.evaluation.fitter import Fitter
from slidebench.forking import can_fork
from slidebench.models.device import torch_threads

pytestmark = pytest.mark.skipif(not can_fork() or torch.cuda.is_available(), reason="needs fork")

QUICK = {"epochs": 2, "min_batches": 2, "dropout": 0.25, "width": 64, "gate_width": 8}


@pytest.fixture
def study(monkeypatch):
    """Gives a function that runs on so many cores, from an empty cache."""
    rows = feature_cohort(30, split=FIXED)[::2]
    bags = np.random.default_rng(0).normal(size=(30, 100, 16))
    np.savez("feats.npz", slide_id=[row["slide"] for row in rows], embedding=bags)
    write_table(rows)
    monkeypatch.setattr(small_fits, "_FEWEST_TILES_TO_FORK", 0)

    def run(cores, **arguments):
        monkeypatch.setenv("SLIDEBENCH_CORES", str(cores))
        monkeypatch.setenv("SLIDEBENCH_CACHE", f"cache-{cores}")
        with torch_threads(cores):
            return slidebench.run("abmil:f", "task.yaml", **{"options": QUICK} | arguments)

    return run


def test_fits_side_by_side_give_every_digit_of_fits_in_turn(study, monkeypatch):
    in_turn, fitted_here, fit = study(1), [], Fitter._fit
    monkeypatch.setattr(Fitter, "_fit", lambda *given: fitted_here.append(1) or fit(*given))
    together = study(2)
    assert not fitted_here
    assert together.predictions.equals(in_turn.predictions)
    assert together.scores.equals(in_turn.scores)
    assert together.records[0].tuning == in_turn.records[0].tuning


@pytest.mark.heavy
def test_a_fault_in_another_process_is_raised_here(study):
    with pytest.raises(slidebench.UserError, match="finite"):
        study(2, options=QUICK | {"learning_rate": 1e30})


def test_a_model_with_a_lazy_layer_has_no_size_yet_and_keeps_all_threads():
    inputs = SimpleNamespace(tiles=[10, 20])
    assert small_fits.is_small(inputs, lambda: torch.nn.Linear(2, 2), "cpu")
    assert not small_fits.is_small(inputs, lambda: torch.nn.LazyLinear(2), "cpu")
