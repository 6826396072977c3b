import os
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import slidebench
from made_up import feature_cohort, write_table, write_task
from slidebench.errors import SlideError
from slidebench.features.formats import as_feature_matrix, read_bag
from slidebench.features.imported import implausible, summarise

FEATURES = np.arange(12, dtype="float32").reshape(4, 3)
CELLS = np.array([[0, 0], [1, 0], [0, 1], [5, 3]])


def h5(path, arrays, file_attributes=(), coords_attributes=()):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)
        file.attrs.update(file_attributes)
        if coords_attributes:
            file["coords"].attrs.update(coords_attributes)
    return Path(path)


@pytest.mark.parametrize(
    ("name", "step", "on_file", "on_coords", "size"),
    [
        ("features", 512, {}, {}, 512),
        ("features", 1024, {}, {"patch_size": 256, "patch_size_level0": 1024}, 1024),
        ("feats", 256.0, {"unit": "um", "tile_size_um": 256, "tile_size_px": 224}, {}, 224),
        ("feats", 256.0, {"unit": "um", "tile_size": 256}, {}, 224),
    ],
    ids=["CLAM", "TRIDENT", "STAMP", "STAMP 2.0"],
)
def test_other_tools_files(name, step, on_file, on_coords, size):
    bag = read_bag(h5("a.h5", {name: FEATURES, "coords": CELLS * step}, on_file, on_coords))
    assert (bag.features == FEATURES).all() and bag.tile_size == size
    assert (bag.coords == CELLS * size).all()


def test_real_files(shared):
    bag = read_bag(next((shared / "features/stamp_ctranspath").iterdir()))
    assert bag.features.shape == (1896, 768) and bag.tile_size == 224
    with pytest.raises(SlideError, match="it holds coords"):
        read_bag(next((shared / "features/clam_coords").iterdir()))


def test_slide_level_files():
    bag = read_bag(h5("a.h5", {"features": FEATURES[0], "coords": CELLS}))
    assert bag.features.shape == (1, 3) and bag.coords is None
    elf = read_bag(h5("b.h5", {"features": FEATURES[:1], "features_dim": FEATURES[1:2]}))
    assert (elf.features == FEATURES[1]).all()


def test_bare_arrays_and_a_batch_axis():
    tiles = torch.tensor(FEATURES)
    torch.save(list(tiles), "tiles.pt")
    torch.save([tiles], "whole.pt")
    np.save("a.npy", FEATURES)
    np.savez("unnamed.npz", FEATURES)
    np.savez("a.npz", features=FEATURES, coords=CELLS * 512)
    h5("a.h5", {"features": FEATURES[None], "coords": CELLS[None] * 512})
    for name in ("tiles.pt", "whole.pt", "a.npy", "unnamed.npz", "a.npz", "a.h5"):
        bag = read_bag(Path(name))
        assert bag.features.tolist() == FEATURES.tolist()
        assert bag.tile_size == (512 if name in ("a.npz", "a.h5") else None)


@pytest.mark.parametrize("slide", ["{}", "{}/features.h5"])
def test_a_folder_for_each_slide(slide):
    write_table([{"slide": slide.format(name), "patient": name, "label": 0} for name in "ab"])
    for name, bag in (("a", FEATURES), ("b", -FEATURES)):
        h5(f"bags/{name}/features.h5", {"features": bag})
        h5(f"bags/{name}/coords.h5", {"coords": CELLS})
    write_task(features={"f": "bags"})
    assert slidebench.embed("max:f", "task.yaml").embeddings.tolist() == [[9, 10, 11], [0, -1, -2]]


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_a_pickle_with_code_is_refused():
    torch.save(MakesFolder(), "a.pt")
    with pytest.raises(SlideError, match=r"could run code|plain tensors"):
        read_bag(Path("a.pt"))
    assert not Path("made").exists()


@pytest.fixture
def two_patients():
    rows = [("a", "p"), ("b", "p"), ("c", "q")]
    write_table([{"slide": slide, "patient": patient, "label": 0} for slide, patient in rows])
    bags = {"a": FEATURES, "b": FEATURES[:1] + 100, "c": -FEATURES}
    Path("clam/pt_files").mkdir(parents=True)
    for slide, bag in bags.items():
        h5(f"clam/h5_files/{slide}.h5", {"features": bag, "coords": CELLS[: len(bag)] * 2 * 256})
        torch.save(torch.from_numpy(bag), f"clam/pt_files/{slide}.pt")
        np.save(f"clam/pt_files/{slide}.npy", CELLS)
    np.savez("x.npz", slide_id=["c", "b", "a"], embedding=np.arange(12.0).reshape(3, 2, 2))
    write_task(features={"clam": "clam", "pt": "clam/pt_files", "x": "x.npz"})


def test_pooling_joins_slides_and_concatenates_inputs(two_patients, cli):
    assert cli("embed --encoder max:pt+x --task task.yaml --out e.h5").code == 0
    with h5py.File("e.h5") as file:
        assert file["ids"].asstr()[()].tolist() == ["p", "q"]
        assert file["embeddings"][()].tolist() == [[100, 101, 102, 10, 11], [0, -1, -2, 2, 3]]
    mean = slidebench.embed("mean:clam", "task.yaml").embeddings
    assert mean[0] == pytest.approx([118 / 5, 123 / 5, 128 / 5])


def test_a_spatial_encoder_sees_one_slide_at_a_time(two_patients):
    h5("clam/h5_files/b.h5", {"features": FEATURES[:2], "coords": CELLS[:2] * 1024})
    Path("spatial.py").write_text(
        "import torch, slidebench\n"
        "class Model(torch.nn.Module):\n"
        "    def __init__(self, widths): super().__init__()\n"
        "    def forward(self, x): return torch.tensor([len(x[0].coords), x[0].tile_size])\n"
        "SPEC = slidebench.SlideEncoderSpec(name='spatial', build=Model, needs_coords=True)\n"
    )
    found = slidebench.embed("spatial.py:clam", "task.yaml").embeddings
    assert found.tolist() == [[3, 768], [4, 512]]
    with pytest.raises(slidebench.UserError, match="needs the tiles' coordinates"):
        slidebench.embed("spatial.py:pt", "task.yaml")


def test_changed_features_are_embedded_again(two_patients):
    slidebench.embed("max:pt", "task.yaml")
    torch.save(torch.full((1, 3), 7.0), "clam/pt_files/c.pt")
    assert slidebench.embed("max:pt", "task.yaml").embeddings[1].tolist() == [7, 7, 7]


def test_touched_files_need_no_write_to_the_cache(two_patients, monkeypatch):
    first = slidebench.embed("mean:clam", "task.yaml").embeddings
    for file in Path("clam").rglob("*.h5"):
        file.touch()
    monkeypatch.delattr("slidebench.cache.store.Namespace.put")
    assert (slidebench.embed("mean:clam", "task.yaml").embeddings == first).all()


def test_a_bad_file_costs_a_patient_only_that_slide():
    write_table([{"slide": f"s{i}", "patient": f"p{i // 2}", "label": 0} for i in range(6)])
    for i, value in enumerate([1, np.nan, 2, 3, 4, 5]):
        h5(f"bags/s{i}.h5", {"features": np.full((2, 3), value, "float32")})
    write_task(features={"f": "bags"})
    assert slidebench.embed("mean:f", "task.yaml").embeddings[:, 0].tolist() == [1, 2.5, 4.5]


def test_features_of_two_widths_are_refused(two_patients):
    torch.save(torch.ones(2, 5), "clam/pt_files/c.pt")
    with pytest.raises(slidebench.UserError, match="5 for 'c'"):
        slidebench.embed("mean:pt", "task.yaml")


@pytest.mark.parametrize("reduction", ["mean", "max"])
def test_pooling_on_arrays_equals_its_module(reduction):
    from slidebench_plugins.slide_encoders.array_pooling import pool
    from slidebench_plugins.slide_encoders.pooling import Pooling

    random = np.random.default_rng(0)
    features = [random.normal(5, 1, (3000, width)).astype("float16") for width in (3, 4)]
    bags = [slidebench.Bag(torch.tensor(tiles).float()) for tiles in features]
    assert pool(features, reduction) == pytest.approx(Pooling([3, 4], reduction)(bags), rel=1e-6)


def test_every_float16_is_told_as_finite_or_not():
    values = np.arange(2**16, dtype="uint16").view("float16")
    as_feature_matrix(values[np.isfinite(values)])
    for value in values[~np.isfinite(values)]:
        with pytest.raises(SlideError, match="not finite"):
            as_feature_matrix(np.array([1, value], "float16"))


def save_bags(bags, container):
    ids = [f"s{i:03}" for i in range(len(bags))]
    write_table([{"slide": name, "patient": name, "label": i % 2} for i, name in enumerate(ids)])
    np.savez("f.npz", slide_id=ids, embedding=bags)
    for name, bag in zip(ids, bags if container == "bags" else (), strict=False):
        h5(f"bags/{name}.h5", {"features": bag})
    write_task(features={"f": container})
    return ids


def left_out(ids):
    return sorted(set(ids) - set(slidebench.embed("mean:f", "task.yaml").ids))


@pytest.mark.parametrize("container", ["bags", "f.npz"])
def test_wild_and_constant_bags_are_left_out_on_every_read(container):
    bags = np.random.default_rng(0).normal(size=(45, 16, 8)).astype("float32")
    bags[:4] *= np.array([1e20, 30, 1 / 30, 1e-30], "float32")[:, None, None]
    bags[4], bags[5], bags[6], bags[7, 3, 3] = 0, 1, bags[6, 0], 1e6
    bags[8] *= 3
    ids = save_bags(bags, container)
    assert left_out(ids) == left_out(ids) == ids[:8]


def test_one_wild_embedding_gives_the_result_of_the_others():
    rows = feature_cohort()
    arrays = dict(np.load("feats.npz"))
    arrays["embedding"][0] *= 1e20
    np.savez("feats.npz", **arrays)
    found = slidebench.run("mean:f", "task.yaml", options={"c": 1.0})
    assert found.records[0].excluded == {"features are out of scale": 1}
    write_table(rows[1:])
    clean = slidebench.run("mean:f", "task.yaml", options={"c": 1.0})
    assert found.predictions.score.tolist() == clean.predictions.score.tolist()


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("factors", [[1e300], [1e-30], [0], [1, 1000]])
def test_a_cohort_of_wild_bags_is_refused(factors):
    bags = np.random.default_rng(0).normal(size=(12, 8)) * np.resize(factors, (12, 1))
    with pytest.raises(slidebench.UserError, match=r"x features are (out of scale|constant)"):
        left_out(save_bags(bags, "f.npz"))


def test_measurements_counts_and_sums_are_not_taken_for_faults():
    random = np.random.default_rng(0)
    burden = np.append([0, 1e-9, 900], random.lognormal(size=197))[:, None]
    mutations = (random.random((200, 20)) < 0.1) * 1.0
    sums = random.normal(size=(200, 8)) * random.lognormal(7, 1.2, (200, 1))
    assert not mutations.any(axis=1).all()
    for features in (burden, mutations, sums):
        assert left_out(save_bags(features, "f.npz")) == []
    burden[5] = 1e9
    assert left_out(save_bags(burden, "f.npz")) == ["s005"]


def test_no_real_bag_is_implausible(shared):
    archives = [np.load(file) for file in shared.rglob("*.npz")]
    cohorts = [archive["embedding"] for archive in archives if "embedding" in archive]
    cohorts.append([read_bag(f).features for f in shared.glob("features/*/pt_files/*.pt")])
    assert len(cohorts) >= 6
    for bags in cohorts:
        values = {i: summarise(np.atleast_2d(bag)) for i, bag in enumerate(bags)}
        assert implausible(values, bags[0].shape[-1]) == {}


def test_coordinates_in_another_unit_than_the_tile_size_are_not_trusted():
    cells = np.mgrid[:5, :4].reshape(2, -1).T
    for step, size in {1: None, 102: 512, 512: 512}.items():
        with h5py.File("a.h5", "w") as file:
            file["features"], file["coords"] = np.ones((20, 4)), cells * step
            file["coords"].attrs["patch_size_level0"] = 512
        assert read_bag(Path("a.h5")).tile_size == size


def test_slides_that_all_embed_alike_get_a_warning(cli):
    rows = feature_cohort(4)
    line = "embed --encoder mean:f --task task.yaml --out e.h5"
    assert "alike" not in cli(line).err
    np.savez("feats.npz", slide_id=[row["slide"] for row in rows], embedding=np.ones((8, 3)))
    assert "embeds all units alike" in cli(line).err
