import numpy as np
import pytest
from scipy.spatial.distance import cosine

from slidebench.evaluation.robustness import summarise
from slidebench.stats.robustness import croma


def test_croma_follows_its_definition_and_leaves_out_the_own_patient(monkeypatch):
    monkeypatch.setattr("slidebench.stats.robustness._DISTANCES_AT_ONCE", 200)
    random, patients = np.random.default_rng(0), np.arange(48) // 2
    embeddings = 3 + random.normal(size=(24, 4))[patients] + random.normal(size=(48, 4)) / 10
    labels, sites = random.integers(0, 2, 48), random.choice(3, 48, p=[0.5, 0.4, 0.1])

    def distance(query, is_same_class):
        wanted = (labels == labels[query]) == is_same_class
        wanted &= ((sites == sites[query]) != is_same_class) & (patients != patients[query])
        nearest = sorted(cosine(embeddings[query], other) for other in embeddings[wanted])[:5]
        return np.mean(nearest) if len(nearest) == 5 else np.nan

    by_site, by_class = np.array([[distance(q, same) for q in range(48)] for same in (False, True)])
    found = croma(embeddings, labels, sites, patients, np.arange(48))
    np.testing.assert_allclose(found, (by_site - by_class) / (by_site + by_class))
    assert 0 < np.isnan(found).sum() < 10


def test_no_figure_of_croma_is_one_patients():
    margins = np.concatenate([np.arange(51) ** 2 / 2500, np.full(17, np.nan)])
    expected = {"median": (25**2 + 2) / 2500, "share": 0.75, "worst_tenth": 6 / 2500}
    assert summarise(margins, np.arange(68)) == pytest.approx(expected, abs=5e-4)
    assert list(summarise(margins, np.arange(68) // 2)) == ["median", "share"]
    assert summarise(margins, np.arange(68) // 3) == {}
