import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from slidebench.cohort.folds import site_groups, stratified_folds, tuning_folds

cohorts = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 25)), min_size=2, max_size=80)


@given(cohorts, st.integers(2, 6), st.integers(0, 99), st.randoms())
def test_groups_stay_whole_in_any_row_order(rows, folds, seed, random):
    def assign(rows):
        groups = [str(group) for _, group in rows]
        found = stratified_folds(np.array([label for label, _ in rows]), groups, folds, seed)
        return set(zip(groups, found.tolist(), strict=True))

    assigned = assign(rows)
    assert len(assigned) == len({group for _, group in rows})
    assert assign(random.sample(rows, len(rows))) == assigned


@given(st.lists(st.integers(1, 40), min_size=2, max_size=5), st.integers(2, 6))
def test_single_patients_spread_evenly(counts, folds):
    labels = np.repeat(np.arange(len(counts)), counts)
    fold_of = stratified_folds(labels, [str(i) for i in range(len(labels))], folds, 0)
    for chosen in [*(labels == label for label in range(len(counts))), slice(None)]:
        assert np.ptp(np.bincount(fold_of[chosen], minlength=folds)) <= 1


@given(cohorts)
def test_tuning_folds_keep_groups_apart_and_every_class_in(rows):
    labels, groups = np.array([r[0] for r in rows]), np.array([str(r[1]) for r in rows])
    for fit, validate in tuning_folds(labels, [groups.tolist()], 0):
        assert not set(groups[fit]) & set(groups[validate])
        assert set(labels[fit]) == set(labels[validate]) == set(labels)


def test_the_seed_changes_the_folds():
    labels, groups = np.arange(40) % 2, [f"p{i}" for i in range(40)]
    assert (stratified_folds(labels, groups, 5, 0) != stratified_folds(labels, groups, 5, 1)).any()


def test_a_patient_at_two_sites_ties_them():
    groups = site_groups([("a", "x"), ("b", "y"), ("c", "z"), ("d", "y"), ("d", "x")])
    assert groups["a"] == groups["b"] == groups["d"] != groups["c"]
