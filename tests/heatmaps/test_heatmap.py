import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from PIL import Image
from scipy.stats import pearsonr

import slidebench
from made_up import glass, slide_cohort, tissue, write_svs, write_table, write_task
from odd_slides import write_scn
from slidebench.heatmaps import drawing
from slidebench.heatmaps.drawing import Picture
from slidebench.heatmaps.tile_scores import TileScores, combine, paint
from slidebench.training.loop import Trainer

MODELS = """
import torch, slidebench

class Shade(torch.nn.Module):
    def forward(self, x):
        return x.mean((2, 3))

class Darkest(torch.nn.Module):
    def __init__(self, widths):
        super().__init__()
    def forward(self, bags):
        return torch.cat([w @ bag.features for w, bag in zip(self.attention(bags), bags)])
    def attention(self, bags):
        return [(-20 * bag.features[:, 0]).softmax(0) for bag in bags]

class Spatial(Darkest):
    def attention(self, bags):
        assert not ((bags[0].coords - bags[0].coords[0]) % bags[0].tile_size).any()
        return super().attention(bags)

PLAIN = {"input_px": 8, "mean": (0, 0, 0), "std": (1, 1, 1), "version": "1"}
SHADE = slidebench.TileEncoderSpec(name="shade", build=Shade, **PLAIN)
BLUE = slidebench.TileEncoderSpec(name="blue", build=Shade, columns=(2, 3), **PLAIN)
DARKEST = slidebench.SlideEncoderSpec(name="darkest", build=Darkest)
SPATIAL = slidebench.SlideEncoderSpec(name="spatial", build=Spatial, needs_coords=True)
"""
SPOT = np.array([563, 307])
"""The top left of a dark square of one tile's size, off the run's grid."""

ONE_STEP = {"epochs": 1, "min_batches": 1, "learning_rate": 1e-4}


def run(encoder, **options):
    Path("models.py").write_text(MODELS)
    return slidebench.run(encoder, "task.yaml", plugins=["models.py"], **options).folders[0]


def spotted():
    image = tissue(768, 1024, strength=0.5)
    image[SPOT[1] : SPOT[1] + 256, SPOT[0] : SPOT[0] + 256] = tissue(256, 256, strength=2)
    return image


@pytest.fixture(autouse=True)
def _small_pictures(monkeypatch):
    monkeypatch.setattr(drawing, "_DPI", 80)
    monkeypatch.setattr(drawing, "MAP_PX", 300)


@pytest.fixture
def cohort():
    slide_cohort(8)
    write_svs("slides/s00.svs", spotted())


@pytest.fixture
def pictures(monkeypatch):
    """What would be drawn. Drawing is the slow part."""
    kept = []
    monkeypatch.setattr(Picture, "write", lambda picture, path: kept.append(picture))
    return kept


def test_a_hot_spot_lands_on_its_pixels_where_the_scan_starts_at_an_offset(cohort, monkeypatch):
    offset = np.array([1792, 512])
    Path("slides/s00.svs").unlink()
    write_scn("slides/s00.scn", spotted(), offset)
    write_task(slides="slides", split={"folds": 2}, synthetic=True)
    saved, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *a, **k: saved.append((a[0], k)) or save(*a, **k))
    folder = run("darkest:shade")
    drawn = slidebench.heatmap(folder, "s00")

    assert drawn.file == folder.absolute() / "heatmaps/s00.png" and drawn.overlap == 0.8
    best = drawn.tiles.coords[drawn.top]
    assert best[0].tolist() == (offset + SPOT).tolist()
    assert (np.abs(best[:, None] - best).max(2) + 256 * np.eye(len(best)) >= 255).all()

    ((figure, how),) = saved
    assert any("SIMULATED" in text.get_text() for text in figure.texts)
    page, png = how["bbox_inches"], np.asarray(Image.open(drawn.file).convert("RGB"), float)

    def seen(axes, points):
        inches = axes.transData.transform(points) / figure.dpi
        x, y = ((inches - (page.x0, page.y1)) * (how["dpi"], -how["dpi"])).astype(int).T
        return png[y, x]

    points = offset + np.mgrid[0:1024:8, 0:768:8].reshape(2, -1).T
    plain, covered = seen(figure.axes[0], points), seen(figure.axes[1], points)
    red, green, blue = (2 * covered - plain).T
    is_dark, is_hot = plain[:, 1] < 60, (red > 170) & (red > green + 60) & (red > blue + 100)
    for found in (is_dark, is_hot):
        assert np.median(points[found], axis=0) == pytest.approx(offset + SPOT + 128, abs=20)
    assert seen(figure.axes[0], [offset - 100]).min() == 255


def test_scores_of_all_grids_are_the_models_logits(cohort, pictures):
    folder = run("darkest:shade+blue")
    drawn = slidebench.heatmap(folder, "s00.svs", overlap=0.5)
    image, corners = spotted(), drawn.tiles.coords.tolist()
    assert sorted(corners) == [[x, y] for x in range(0, 769, 128) for y in range(0, 513, 128)]
    logits = -np.array([image[y : y + 256, x : x + 256].mean((0, 1)) for x, y in corners])
    red, _, blue = ((logits - logits.min(0)) / np.ptp(logits, axis=0)).T
    assert drawn.members["shade"].scores == pytest.approx(red, abs=0.02)
    assert drawn.members["blue"].scores == pytest.approx(blue, abs=0.02)
    assert drawn.tiles.scores == pytest.approx((red + blue) / 2, abs=0.02)
    expected = pearsonr(*(member.scores for member in drawn.members.values())).statistic
    assert drawn.correlation[0, 1] == pytest.approx(expected)
    entries = len(list(Path("cache/v1/features").rglob("*.h5")))
    slidebench.heatmap(folder, "s00", overlap=0.5)
    assert len(list(Path("cache/v1/features").rglob("*.h5"))) == entries == 8 + 3


def test_a_spatial_encoder_sees_one_grid_at_a_time(cohort, pictures):
    folder = run("spatial:shade")
    assert len(slidebench.heatmap(folder, "s00", overlap=0.5).tiles.scores) == 35
    assert len(slidebench.heatmap(folder, "s01", overlap=0.5).tiles.scores) == 3


def test_without_the_slides_the_runs_own_tiles_are_drawn(cohort, pictures):
    folder = run("darkest:shade")
    shutil.rmtree("slides")
    assert len(slidebench.heatmap(folder, "s00").tiles.scores) == 12
    assert pictures[0].scene.pixels is None and pictures[0].scene.mpp == 0.5


def test_the_command_prints_an_ensembles_correlation_from_any_folder(cohort, cli, monkeypatch):
    run("darkest:shade+blue@128px")
    monkeypatch.chdir("slides")
    outcome = cli("heatmap ../results --slide s00 --overlap 0 --top 2 --out a.png")
    assert outcome.code == 0 and Image.open("a.png").width > 700
    assert outcome.out.split("Pearson r")[1].split()[:2] == ["shade", "blue@128px"]
    assert ["1", "1.0", "512", "256"] in [line.split() for line in outcome.out.splitlines()]


def test_members_on_other_tilings_meet_at_the_first_ones_tiles():
    coarse = TileScores(np.array([0, 0.5, 1]), np.array([[0, 0], [30, 0], [60, 0]]), 30)
    fine = TileScores(np.array([1, 0.3, 0]), np.array([[10, 10], [0, 0], [40, 10]]), 10)
    mean, correlation = combine([coarse, fine])
    assert mean.scores == pytest.approx([1 / 3, 0, 1]) and correlation[0, 1] == pytest.approx(-1)
    overlapping = TileScores(np.array([0.0, 1]), np.array([[10, 0], [12, 0]]), 4)
    expected = [0, 0, 0.5, 0.5, 1, 1, np.nan, np.nan]
    assert paint(overlapping, (10, 0, 8, 4), 8)[0] == pytest.approx(expected, nan_ok=True)


def imported_cohort(**keys):
    """STAMP's files, whose positions are microns. Tile 5 gives the label away."""
    rows = [{"slide": f"s{i:02}", "patient": f"p{i:02}", "label": i % 2} for i in range(16)]
    Path("stamp").mkdir()
    for i, row in enumerate(rows):
        features = np.random.default_rng(i).normal(0, 0.1, (6, 8))
        features[5, :2] = -1, row["label"]
        with h5py.File(f"stamp/{row['slide']}.h5", "w") as file:
            file["feats"], file["coords"] = features, np.mgrid[:3, :2].reshape(2, -1).T * 128.0
            file.attrs.update(tile_size_um=128, tile_size_px=224)
    write_table([row | {"split": "test" if i < 6 else "train"} for i, row in enumerate(rows)])
    write_task(**{"features": {"f": "stamp"}, "split": {"folds": 2}} | keys)


def test_imported_features_keep_their_tiling_and_meet_the_slide_in_its_pixels(pictures):
    imported_cohort(slides="slides")
    write_svs("slides/s00.svs", tissue(1024, 1536), mpp=0.25)
    write_svs("slides/s02.svs", glass(256, 256), mpp=0.25)
    folder = run("darkest:f")
    drawn = slidebench.heatmap(folder, "s00")
    assert (drawn.overlap, drawn.tiles.tile_size) == (0, 512)
    assert drawn.tiles.coords[drawn.top[0]].tolist() == [1024, 512] and len(drawn.top) == 6
    assert np.abs(pictures[0].crops[0][1].astype(float) - _last_tile()).mean() < 3
    assert "stands alone" in slidebench.heatmap(folder, "s01").notes[-1]
    with pytest.raises(slidebench.UserError, match="must be level-0 pixels of that slide"):
        slidebench.heatmap(folder, "s02")


def _last_tile():
    return np.asarray(Image.fromarray(tissue(1024, 1536)[512:, 1024:]).resize((384, 384)))


@pytest.mark.parametrize(
    ("keep", "note", "trainings"),
    [("auto", "as the run kept it", 2), ("none", "gives the run's predictions", 3)],
)
def test_a_trained_encoder_is_that_of_the_fold_which_tested_the_patient(
    pictures, monkeypatch, keep, note, trainings
):
    imported_cohort()
    trained, train = [], Trainer.train
    monkeypatch.setattr(Trainer, "train", lambda t, *a: trained.append(t) or train(t, *a))
    options = {"epochs": 2, "width": 8, "gate_width": 4, "learning_rate": 1e-4}
    folder = run("abmil:f", options=options, exact=True, keep_models=keep)
    _, late = trained
    slide = trained[0].cases.slides[0][0]
    assert (slide,) not in late.cases.slides
    (weights,) = late.objective.encoder.cpu().attention(late.cases.store.load((slide,)))
    logits = weights.detach().log().numpy()
    for _ in range(2):
        drawn = slidebench.heatmap(folder, slide)
        assert drawn.tiles.scores == pytest.approx(
            (logits - logits.min()) / np.ptp(logits), abs=1e-3
        )
        assert "fold 1" in drawn.notes[1] and note in drawn.notes[1]
    assert len(trained) == trainings


@pytest.mark.heavy
def test_the_candidate_that_the_fold_chose_is_drawn(pictures):
    imported_cohort()
    options = {"epochs": 2, "gate_width": 4}
    folder = run("abmil:f", options=options, tune={"learning_rate": [1e30, 0.05], "width": [4, 8]})
    drawn = slidebench.heatmap(folder, "s00")
    (width,) = re.findall(r"chose width=(\d) learning_rate=0.05", drawn.notes[1])
    alone = run("abmil:f", options=options | {"learning_rate": 0.05, "width": int(width)})
    assert np.array_equal(drawn.tiles.scores, slidebench.heatmap(alone, "s00").tiles.scores)


@pytest.mark.heavy
def test_a_result_from_before_the_default_grid_is_drawn_at_its_one_rate(pictures, monkeypatch):
    imported_cohort()
    options = {"epochs": 2, "width": 8, "gate_width": 4}
    with monkeypatch.context() as earlier:
        earlier.setattr("slidebench.evaluation.encoders.default_axes", lambda *_: ())
        folder = run("abmil:f", options=options, keep_models="none")
    assert "gives the run's predictions" in slidebench.heatmap(folder, "s00").notes[1]


def test_a_pretrained_encoder_outlives_the_cache_and_is_drawn_only_for_tested_slides(
    pictures, monkeypatch
):
    imported_cohort(split={"kind": "fixed", "column": "split"})
    folder = run("elf-scratch:f", options={"epochs": 1, "min_batches": 1})
    monkeypatch.delattr(Trainer, "train")
    shutil.rmtree("cache")
    assert "as the run kept it" in slidebench.heatmap(folder, "s00").notes[1]
    with pytest.raises(slidebench.UserError, match=r"No fold tested 's09'.*s00"):
        slidebench.heatmap(folder, "s09")


def test_an_encoder_that_is_pretrained_and_then_finetuned_gives_the_runs_predictions(pictures):
    imported_cohort()
    folder = run("elf-scratch:f", protocol="finetune", options=ONE_STEP)
    kept = slidebench.heatmap(folder, "s03").tiles.scores
    shutil.rmtree(folder / "fold-models")
    assert slidebench.heatmap(folder, "s03").tiles.scores == pytest.approx(kept)
    for slide in ("s00", "s03"):
        assert "gives the run's predictions" in slidebench.heatmap(folder, slide).notes[1]
    shutil.rmtree("cache")
    assert "were not compared" in slidebench.heatmap(folder, "s00").notes[1]


@pytest.mark.heavy
def test_with_several_seeds_each_pretrains_as_alone_and_the_first_is_drawn(pictures):
    imported_cohort(split={"kind": "fixed", "column": "split"})
    asked = {"protocol": "finetune", "options": ONE_STEP}
    folder = run("elf-scratch:f", seed=[2, 3], **asked)
    note = slidebench.heatmap(folder, "s00").notes[1]
    assert "under seed 2" in note and "as the run kept it" in note
    shutil.rmtree("cache")
    alone = pd.read_csv(run("elf-scratch:f", seed=3, **asked) / "predictions.csv").score.tolist()
    first, second = (rows for _, rows in pd.read_csv(folder / "predictions.csv").groupby("seed"))
    assert first.score.tolist() != second.score.tolist() == alone


def test_pretiled_tiles_are_ranked_by_name(pictures):
    for row in slide_cohort(8, slides="tiles"):
        Path("tiles", row["slide"]).mkdir(parents=True)
        for i, strength in enumerate([1, 1, 0.5, 2, 1.5]):
            image = tissue(32, 32, int(row["slide"][1:]), strength)
            Image.fromarray(image).save(f"tiles/{row['slide']}/{i}.png")
    Path("tiles/s00/1.png").write_text("damaged")
    slidebench.heatmap(run("darkest:shade"), "s00", top=3)
    assert pictures[0].scene is None
    assert [caption.split()[-1] for caption, _ in pictures[0].crops] == ["3.png", "4.png", "0.png"]


def test_what_has_changed_since_the_result_is_refused_before_any_extraction(cohort, tiny, pictures):
    folder = run(f"darkest:{tiny}")
    shutil.rmtree("cache")
    changes = {
        "labels.csv": (lambda was: was.replace(b"p00,0", b"p00,1"), "labels or splits"),
        "slides/s05.svs": (lambda was: was + b"0", "The slides"),
        "tiny.safetensors": (lambda was: was[:-4] + bytes([1, 2, 3, 4]), "tile encoder's weights"),
        "models.py": (lambda was: was.replace(b"-20", b"20"), "slide encoder's weights, code"),
    }
    for name, (change, message) in changes.items():
        assert not list(Path("cache").rglob("*.h5"))
        was = Path(name).read_bytes()
        Path(name).write_bytes(change(was))
        with pytest.raises(slidebench.UserError, match=message):
            slidebench.heatmap(folder, "s00")
        Path(name).write_bytes(was)
    assert len(slidebench.heatmap(folder, "s00", overlap=0).tiles.scores) == 12
    assert len(list(Path("cache").rglob("*.h5"))) == 1


def test_mistakes_name_the_fix_and_overwrite_nothing(cohort, cli):
    write_svs("slides/s07.svs", glass(256, 256))
    pooled, folder = run("mean:shade"), run("darkest:shade")
    Image.fromarray(glass(4, 4)).save("mine.png")
    for line, message in {
        f"{pooled} --slide s00": "no attention weights",
        "results --slide s00": "holds 2 results",
        "slides --slide s00": "holds no result",
        f"{folder} --slide s07": "left out of this result: no tissue found",
        f"{folder} --slide p00": "Name one of: s00",
        f"{folder} --slide s00 --overlap 80": "from 0 to 0.9",
        f"{folder} --slide s00 --out mine.png": "is not a heatmap",
    }.items():
        outcome = cli(f"heatmap {line}")
        assert outcome.code == 2 and message in outcome.err
    assert Image.open("mine.png").size == (4, 4)
