"""Models that stay loaded, and the shortcuts that long jobs and accelerators take."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import slidebench
from made_up import cosine, read_h5, tissue, write_svs
from slidebench.features import compiling, lanes, pipeline
from slidebench.features.resize import Preparation
from slidebench.features.summary import ExtractionSummary
from slidebench.features.tile_model import TileModel
from slidebench.features.winograd import WinogradConv
from test_extract import plugin

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture
def calibrated(monkeypatch):
    """One extractor serves every call. Gives the name of each model that it calibrates."""
    extractor, names, calibrate = pipeline.Extractor("cpu"), [], TileModel.calibrate
    monkeypatch.setattr(pipeline, "Extractor", lambda *_, **__: extractor)
    monkeypatch.setattr(
        TileModel, "calibrate", lambda s, *rest: names.append(s.spec.name) or calibrate(s, *rest)
    )
    return names


def tiles_of_new_slides(encoders, count):
    for seed in range(count):
        write_svs(f"{seed}.svs", tissue(256, 512, seed=seed))
        yield [status.tiles for status in slidebench.extract(f"{seed}.svs", encoders, "out")]


def test_an_extractor_loads_a_model_once(tiny, calibrated):
    assert list(tiles_of_new_slides(tiny, 2)) == [[2], [2]]
    assert calibrated == ["tiny"]


def test_kept_models_make_room_for_each_other(calibrated, monkeypatch):
    monkeypatch.setattr(pipeline.devices, "free_bytes", lambda device: 1000)
    large = [plugin(name, f"x.{name}((2, 3))", parameters=10**9) for name in ("mean", "std")]
    assert list(tiles_of_new_slides(large, 2)) == [[2, 2], [2, 2]]
    assert calibrated == ["std", "mean", "std"]


def test_merged_summaries_give_the_rate_of_one_device():
    total = ExtractionSummary()
    for slide, tiles, seconds in ("a", 300, 1), ("b", 100, 3):
        part = ExtractionSummary("H100", 16, {slide}, tiles, precision={"uni": "float16"})
        part.add("uni", tiles, seconds, seconds)
        total.merge(part)
    assert (total.rate("uni"), total.device, total.slides) == (100, "H100", {"a", "b"})
    assert "400 tiles of 2 slide(s)" in str(total)


class PretendLane(lanes.AcceleratorLane):
    """An accelerator's logic on the CPU."""

    batch_size, compiles, spare_workers = 8, True, 0


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(pipeline, "lane_for", PretendLane)


@pytest.fixture
def compiled_batches(accelerator, monkeypatch):
    """Stands in for the compiler, and gives the size of each batch that it is handed."""
    sizes = []
    monkeypatch.setattr(compiling, "REPAID_AFTER_S", 0)
    monkeypatch.setattr(pipeline, "core_count", lambda: 1)
    monkeypatch.setattr(torch, "compile", lambda f, **_: lambda x: sizes.append(len(x)) or f(x))
    return sizes


def cohort_features(encoder, tiles=(8, 8, 8, 8, 7, 3), **options):
    for seed, count in enumerate(tiles):
        write_svs(f"slides/{seed}.svs", tissue(256, 256 * count, seed=seed))
    done = slidebench.extract("slides", encoder, "out", **options)
    return np.concatenate([read_h5(status.file)["features"] for status in done])


@pytest.mark.parametrize(
    ("forward", "on_device"),
    [("x.flatten(1)", True), ("x.diff(n=9).flatten(1)", False)],
)
def test_the_device_resizes_where_that_keeps_the_features(
    forward, on_device, accelerator, monkeypatch
):
    calls, resize = [], Preparation.on_device
    monkeypatch.setattr(Preparation, "on_device", lambda *a: calls.append(1) or resize(*a))
    encoder = plugin("model", forward, resize_px=40, input_px=33, interpolation="bicubic")
    fast = cohort_features(encoder, [3])
    assert len(calls) == 1 + on_device
    assert cosine(fast, cohort_features(encoder, [3], exact=True)).min() > 0.999


def test_a_long_job_is_compiled_for_one_shape(tiny, compiled_batches):
    fast = cohort_features(tiny)
    assert len(compiled_batches) > 1 and set(compiled_batches) == {8}
    compiled_batches.clear()
    assert fast == pytest.approx(cohort_features(tiny, exact=True), abs=1e-2)
    assert not compiled_batches


def test_only_a_long_job_repays_compiling():
    def repays(seconds, slides_left):
        forecast = compiling.Forecast()
        forecast.seconds = seconds
        return forecast.repays(slides_left)

    assert repays(3, 1000) and repays(700, 0) and not repays(3, 100)


@pytest.mark.parametrize("fault", ["wrong", "refused", "fails later"])
def test_a_faulty_compilation_is_dropped(fault, tiny, compiled_batches, monkeypatch):
    def faulty(module, pixels):
        compiled_batches.append(len(pixels))
        if fault == "refused" or len(compiled_batches) > 1:
            raise torch.OutOfMemoryError
        return module(-pixels if fault == "wrong" else pixels)

    monkeypatch.setattr(torch, "compile", lambda module, **_: partial(faulty, module))
    assert cohort_features(tiny) == pytest.approx(cohort_features(tiny, exact=True), abs=1e-2)
    assert len(compiled_batches) == 1 + (fault == "fails later")


def test_waiting_for_a_turn_is_not_model_time():
    lane = PretendLane(torch.device("cpu"))
    before = lane.turns.submit(time.sleep, 0.3)
    assert lane.run(torch.neg, torch.ones(1))[1] < 0.2 and before.done()


def test_a_model_that_needs_smaller_batches_is_still_compiled(compiled_batches):
    fail = "(_ for _ in ()).throw(torch.OutOfMemoryError())"
    cohort_features(plugin("hungry", f"{fail} if len(x) > 4 else x.mean((2, 3))"))
    assert len(compiled_batches) > 1 and set(compiled_batches) == {4}


@needs_cuda
@pytest.mark.heavy
def test_cuda_compiles_and_keeps_the_features(tiny, monkeypatch, caplog):
    monkeypatch.setattr(compiling, "REPAID_AFTER_S", 0)
    monkeypatch.setattr(lanes.CudaLane, "batch_size", 8)
    caplog.set_level("INFO", "slidebench")
    fast = cohort_features(tiny, [8] * 200, device="cuda")
    assert "Compiling" in caplog.text and "going on" not in caplog.text
    assert cosine(fast, cohort_features(tiny, [8] * 200, exact=True, device="cpu")).min() > 0.999


@needs_cuda
def test_overlapping_cuda_batches_do_not_mix():
    lane = lanes.lane_for(torch.device("cuda"))
    batches = [torch.full((128, 256, 256, 3), shade, dtype=torch.uint8) for shade in range(32)]
    with ThreadPoolExecutor(8) as pool:
        done = list(pool.map(partial(lane.run, lambda x: x.float().flatten(1).amax(1)), batches))
    assert [set(found.tolist()) for found, _ in done] == [{shade} for shade in range(32)]
    assert all(seconds > 0 for _, seconds in done)


@needs_cuda
def test_cuda_recovers_from_running_out_of_memory():
    hoard = "torch.empty(1 << 50 if len(x) > 2 else 1, device=x.device).numel()"
    encoder = plugin("hungry", f"x.mean((2, 3)) * {hoard}")
    assert len(cohort_features(encoder, [9], device="cuda")) == 9


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 7, 7), (3, 8, 13)])
@pytest.mark.parametrize("bias", [True, False])
def test_winograd_is_a_convolution(shape, bias):
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(5, 6, 3, padding=1, bias=bias).requires_grad_(False)
    x, residual = (torch.randn(shape[0], channels, *shape[1:]) for channels in (5, 6))
    found = WinogradConv(conv, relu=True)(x, residual)
    torch.testing.assert_close(found, (conv(x) + residual).relu(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("pooling", ["cls", "cls+mean"])
@pytest.mark.parametrize("family", ["timm", "vit", "dinov2", "dinov2_with_registers"])
def test_skipping_patch_tokens_keeps_the_output(family, pooling, monkeypatch):
    from slidebench_plugins.tile_encoders import timm_model, transformers_model

    def output():
        torch.manual_seed(0)
        if family == "timm":
            sizes = {"img_size": 32, "embed_dim": 24, "depth": 2}
            model = timm_model.TimmEncoder("vit_tiny_patch16_224", pooling, **sizes)
        else:
            config = {"model_type": family, "image_size": 32, "hidden_size": 24}
            model = transformers_model.TransformersEncoder(
                config | {"num_hidden_layers": 2}, pooling
            )
        with FlopCounterMode(display=False) as counter:
            return model.eval()(torch.randn(2, 3, 32, 32)), counter.get_total_flops()

    found, flops = output()
    for module in (timm_model, transformers_model):
        monkeypatch.setattr(module, "skip_patch_tokens", lambda mlp: None)
    expected, all_flops = output()
    torch.testing.assert_close(found, expected)
    assert (flops < all_flops) == (pooling == "cls")
