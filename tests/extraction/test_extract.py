import shutil
from pathlib import Path

import cv2
import h5py
import numpy as np
import openslide
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision import transforms

import slidebench
from devices import DEVICES
from made_up import damage, glass, read_h5, tissue, write_svs
from odd_slides import write_scn
from slidebench.extraction import engine
from slidebench.slides.tiles import Decoding, GridTiles
from tile_plugins import features, plugin


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("exact", [True, False])
def test_features_are_those_of_the_usual_loop(tiny, exact, device):
    write_svs("a.svs", tissue(1100, 1600), 0.25)
    slidebench.extract("a.svs", tiny, "out", exact=exact, device=device)
    found = read_h5("out/tiny/a.h5")
    model = nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.BatchNorm2d(16), nn.ReLU()).eval()
    model.load_state_dict(load_file("tiny.safetensors"))
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    transform = transforms.Compose([transforms.Resize(64), transforms.ToTensor(), normalise])
    slide = openslide.OpenSlide("a.svs")
    regions = [slide.read_region(xy, 0, (512, 512)) for xy in found["coords"].tolist()]
    pixels = torch.stack([transform(r.convert("RGB").resize((256, 256))) for r in regions])
    expected = model(pixels).mean((2, 3)).detach().numpy()
    assert found["features"].shape == (6, 16) and found["features"].dtype == "float32"
    assert np.abs(found["features"] - expected).max() < (1e-5 if exact else 1e-2)
    with h5py.File("out/tiny/a.h5") as file:
        attributes = dict(file["coords"].attrs)
    assert (attributes["patch_size"], attributes["patch_size_level0"]) == (256, 512)
    assert (attributes["level0_magnification"], attributes["target_magnification"]) == (40, 20)
    thumbnail = np.array(Image.open("out/thumbnails/256px_at_20x/a.jpg"), int)
    assert thumbnail.shape == (275, 400, 3)
    # The grid is green, where tissue and glass are not.
    is_green = thumbnail[..., 1] > thumbnail[..., 0] + 60
    x, y = (found["coords"][-1] * 400 / 1600).astype(int)
    assert is_green[y : y + 128, x].all() and not is_green[y + 2 : y + 126, x + 64].any()


def test_a_centre_crop_is_torchvisions():
    write_svs("a.svs", tissue(256, 256))
    spec = {"resize_px": 32, "input_px": 27, "interpolation": "bicubic"}
    found = features(
        plugin("flat", "x.flatten(1)", mean=(0, 0, 0), std=(1, 1, 1), **spec), exact=True
    )
    tile = openslide.OpenSlide("a.svs").read_region((0, 0), 0, (256, 256)).convert("RGB")
    cropped = transforms.CenterCrop(27)(tile.resize((32, 32), Image.Resampling.BICUBIC))
    assert found[0] == pytest.approx(transforms.ToTensor()(cropped).flatten().numpy(), abs=1e-6)


def test_encoders_that_share_a_tiling_share_the_decoding(tiny, reads):
    write_svs("a.svs", tissue(1024, 1280))
    slidebench.extract("a.svs", [tiny, plugin("other", "x.mean((2, 3))")], "out")
    assert reads.count(Decoding.DIRECT) == 20


def test_models_that_do_not_fit_together_take_turns(tiny, reads, monkeypatch):
    write_svs("a.svs", tissue(512, 512))
    monkeypatch.setattr(engine.devices, "free_bytes", lambda device: 1000)
    large = [plugin(name, f"x.{name}((2, 3))", parameters=10**9) for name in ("mean", "std")]
    assert [status.tiles for status in slidebench.extract("a.svs", large, "out")] == [4, 4]
    assert reads.count(Decoding.DIRECT) == 8


def test_parts_of_one_output_share_an_extraction(reads):
    write_svs("a.svs", tissue(256, 512))
    with Path(plugin("whole", "x.mean((2, 3))")).open("a") as file:
        file.write("PART = SPEC.model_copy(update={'name': 'part', 'columns': (0, 2)})\n")
    whole = features("whole", plugins=["whole.py"])
    reads.clear()
    assert (features("part", plugins=["whole.py"]) == whole[:, :2]).all() and not reads


def test_running_out_of_memory_lowers_the_batch_size():
    write_svs("a.svs", tissue(256, 1280))
    fail = "(_ for _ in ()).throw(torch.OutOfMemoryError())"
    assert len(features(plugin("hungry", f"{fail} if len(x) > 1 else x.mean((2, 3))"))) == 5


def test_the_number_of_workers_changes_nothing(tiny, monkeypatch):
    write_svs("a.svs", tissue(2560, 2560))  # It is large enough for readers to share it.
    found = []
    for workers in (1, 5):
        monkeypatch.setenv("SLIDEBENCH_CACHE", f"cache{workers}")
        monkeypatch.setenv("SLIDEBENCH_CORES", str(workers))
        found.append(features(tiny))
        shutil.rmtree("out")
    assert len(np.unique(found[0], axis=0)) == 100 and (found[0] == found[1]).all()


def test_each_slide_gets_features_or_a_reason(tiny, cli):
    write_svs("slides/a-blank.svs", glass(512, 512))
    write_svs("slides/coarse.svs", tissue(512, 512), 4)
    write_svs("slides/dark.svs", tissue(512, 512) // 8)
    write_svs("slides/unscaled.svs", tissue(512, 512), None)
    write_svs("slides/small.svs", tissue(100, 100))
    damage(write_svs("slides/scratched.svs", tissue(1024, 2048), tile=256), 0, [9])
    damage(write_svs("slides/ruined.svs", tissue(2048, 2048), levels=(1, 16)), 0, range(40))
    Path("slides/junk.svs").write_text("not a slide")
    done = cli(f"extract slides --tile-encoder {tiny} --out out --json").json["slides"]
    assert {s["slide"]: (s["reason"] or "").partition(":")[0] for s in done} == {
        "a-blank": "no tissue found",
        "coarse": "scan too coarse",
        "dark": "not a brightfield scan",
        "unscaled": "no resolution",
        "small": "smaller than one tile",
        "scratched": "",
        "ruined": "damaged image data",
        "junk": "unreadable file",
    }
    assert [(s["tiles"], s["lost_tiles"]) for s in done if s["file"]] == [(31, 1)]
    refused = cli(f"extract slides/unscaled.svs --tile-encoder {tiny} --out out")
    assert refused.code == 2 and "--mpp" in refused.err
    assert len(features(tiny, "slides/unscaled.svs", mpp=0.5)) == 4


def test_the_real_slides(tiny, shared):
    done = slidebench.extract(shared / "slides", tiny, "out")
    assert {s.slide[:5]: s.tiles > 0 if s.file else s.reason.partition(":")[0] for s in done} == {
        "CMU-1": True,
        "OS-1-": True,
        "tcga-": "no resolution",
        "test3": "not a brightfield scan",
        "multi": "scan too coarse",
    }


def test_pretiled_tiles_are_used_as_they_are():
    Path("slides/a").mkdir(parents=True)
    for number, (shade, size) in {2: (51, (300, 300)), 10: (255, (90, 100))}.items():
        Image.new("RGB", size, (shade,) * 3).save(f"slides/a/{number}.png")
    encoder = plugin("shade", "x.mean((2, 3))", mean=(0, 0, 0), std=(1, 1, 1))
    assert features(encoder, "slides")[:, 0] == pytest.approx([0.2, 1], abs=1e-3)


def test_tiles_that_do_not_fit_a_readers_memory_together_keep_their_order():
    Path("slides/a").mkdir(parents=True)
    for number, side in enumerate([2048, 64, 1500, *[2048] * 8, 64]):
        Image.new("RGB", (side, side), (20 * number,) * 3).save(f"slides/a/{number}.bmp")
    encoder = plugin("shade", "x.mean((2, 3))", mean=(0, 0, 0), std=(1, 1, 1), input_px=8)
    assert features(encoder, "slides")[:, 0] * 255 == pytest.approx(np.arange(12) * 20, abs=0.2)


def test_a_tile_of_very_many_stored_pixels_is_shrunk_by_its_reader():
    image = glass(4200, 4200)
    image[:, :2100] = 200, 100, 150
    write_svs("a.svs", image, 0.25, levels=(1,))
    spec = {"mean": (0, 0, 0), "std": (1, 1, 1), "tiling": {"px": 64, "mpp": 0.25 * 4200 / 64}}
    (found,) = features(plugin("shade", "x.mean((2, 3))", **spec))
    assert found * 255 == pytest.approx(image.mean((0, 1)), abs=1)


def test_what_is_recomputed(tiny, reads):
    def recomputes(encoder=tiny, slide="here/a.svs", **options):
        reads.clear()
        features(encoder, slide, **options)
        return bool(reads)

    write_svs("here/a.svs", tissue(512, 512))
    assert recomputes() and not recomputes()
    shutil.copytree("here", "there")
    assert not recomputes(slide="there/a.svs") and not recomputes(mpp=0.3)
    assert recomputes(f"{tiny}@128px") and recomputes(exact=True)
    write_svs("here/a.svs", tissue(512, 512, seed=1))
    assert recomputes()
    save_file({k: v * 2 for k, v in load_file("tiny.safetensors").items()}, "tiny.safetensors")
    assert recomputes()
    Path(tiny).write_text(Path(tiny).read_text().replace("ReLU", "GELU"))
    assert recomputes()
    for entry in Path("cache").rglob("*.h5"):
        entry.write_bytes(entry.read_bytes()[:-100])
    assert recomputes() and not recomputes()


def test_another_tools_features_are_not_overwritten(tiny):
    write_svs("a.svs", tissue(256, 256))
    Path("out/tiny").mkdir(parents=True)
    with h5py.File("out/tiny/a.h5", "w") as file:
        file["features"] = [1]
    assert "in the way" in slidebench.extract("a.svs", tiny, "out")[0].reason
    assert read_h5("out/tiny/a.h5")["features"] == [1]


def test_two_slides_of_one_name_are_refused(tiny):
    for folder in "xy":
        write_svs(f"slides/{folder}/a.svs", tissue(256, 256))
    with pytest.raises(slidebench.UserError, match=r"x/a\.svs, slides/y/a\.svs"):
        slidebench.extract("slides", tiny, "out")


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize("architecture", ["resnet18", "resnet26d", "seresnext26d_32x4d"])
def test_fusing_convolutions_keeps_the_output(architecture, on_cpu):
    import timm

    from slidebench.extraction.fusion import fuse, is_convolutional

    torch.manual_seed(0)
    model = timm.create_model(architecture, num_classes=0, zero_init_last=False)
    pixels = torch.randn(3, 3, 64, 64).contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        model(pixels)  # Gives the batch norms statistics of their own.
        expected = model.eval()(pixels)
        fused = fuse(model, torch.float32, on_cpu and torch.backends.mkldnn.is_available())
        assert not is_convolutional(fused)
        assert (fused(pixels) - expected).norm() < 1e-5 * expected.norm()


def test_a_wrong_resolution_yields_only_to_an_override(tiny, caplog):
    write_svs("a.svs", tissue(512, 1024), 0.25)
    assert len(features(tiny, mpp=0.5)) == 2 and "--override-mpp" in caplog.text
    assert len(features(tiny, mpp=0.5, override_mpp=True)) == 8


def test_one_scene_from_four_scanners_gives_close_features(tiny):
    scene = tissue(540, 800)
    scene[:, 256:512] = tissue(540, 256, strength=2)
    scanners = {0.22: (1, 4, 16), 0.25: (1, 2, 4), 0.265: (1, 2, 4), 0.5: (1,)}
    for number, (mpp, levels) in enumerate(scanners.items()):
        scan = cv2.resize(scene, None, fx=0.5 / mpp, fy=0.5 / mpp, interpolation=cv2.INTER_CUBIC)
        write_svs(f"slides/{number}.svs", scan, mpp, levels)
    found = np.stack([read_h5(s.file)["features"] for s in slidebench.extract("slides", tiny, "o")])
    assert found.shape == (4, 6, 16)
    between_tiles = np.linalg.norm(found[0, 0] - found[0, 1])
    assert np.linalg.norm(found - found[0], axis=2).max() < 0.02 * between_tiles


def test_a_scan_at_an_offset_keeps_openslides_frame_and_its_surround_is_glass(tiny):
    image = tissue(512, 640)
    path = write_scn("a.scn", image, (1024, 256))
    assert openslide.OpenSlide(path).properties["openslide.bounds-x"] == "1024"
    (status,) = slidebench.extract(path, tiny, "out")
    corners = [[x, y] for y in (256, 512) for x in (1024, 1280, 1536)]
    assert read_h5(status.file)["coords"].tolist() == corners
    last = GridTiles(path, 0.5, slidebench.Tiling()).read(5, Decoding.DIRECT)
    assert np.abs(last[:, :128] - image[256:, 512:].astype(float)).mean() < 3
    assert (last[:, 128:] == 255).all()


def test_features_that_are_not_finite_in_any_type_are_never_stored():
    write_svs("a.svs", tissue(256, 256))
    Path("endless.py").write_text(
        "import torch, slidebench\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x): return x.mean((2, 3)) / 0\n"
        "SPEC = slidebench.TileEncoderSpec(name='endless', build=Model, input_px=8)\n"
    )
    (status,) = slidebench.extract("a.svs", "endless.py", "out")
    assert "not finite" in status.reason and not list(Path().rglob("*.h5"))
