"""Models that stay loaded, batches that fill across slides, and what an accelerator does."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

import slidebench
from devices import DEVICES, needs_cuda
from made_up import cosine, read_h5, tissue, write_svs
from slidebench.extraction import engine, runners
from slidebench.extraction.runners import resize_by_matrices
from slidebench.extraction.summary import ExtractionSummary
from slidebench.extraction.tile_model import TileModel, repeated_blocks
from slidebench_plugins.tile_encoders import TIMM
from tile_plugins import plugin


@pytest.fixture
def calibrated(monkeypatch):
    """One extractor serves every call. Gives the name of each model that it loads."""
    extractor, names, load = engine.Extractor("cpu"), [], engine.load_tile_model
    monkeypatch.setattr(engine, "Extractor", lambda *_, **__: extractor)
    monkeypatch.setattr(
        engine, "load_tile_model", lambda m, *rest: names.append(m.spec.name) or load(m, *rest)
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
    monkeypatch.setattr(engine.devices, "free_bytes", lambda device: 1000)
    large = [plugin(name, f"x.{name}((2, 3))", parameters=10**9) for name in ("mean", "std")]
    assert list(tiles_of_new_slides(large, 2)) == [[2, 2], [2, 2]]
    assert calibrated == ["std", "mean", "std"]


def test_merged_summaries_give_the_rate_of_one_device():
    total = ExtractionSummary()
    for slide, tiles, seconds in ("a", 300, 1), ("b", 100, 3):
        part = ExtractionSummary(
            "H100", 16, {slide}, tiles, encode_s=4, precision={"uni": "float16"}
        )
        part.add("uni", tiles, seconds, seconds)
        total.merge(part)
    assert (total.rate("uni"), total.device, total.slides) == (100, "H100", {"a", "b"})
    assert "400 tiles of 2 slide(s)" in str(total)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("wait", "readers were the limit.*storage"),
        ("compute", "readers were the limit.*more cores"),
        (None, "model was the limit.*GPU"),
    ],
)
def test_the_summary_names_the_limit(fault, said, in_readers, cli, monkeypatch):
    monkeypatch.setenv("SLIDEBENCH_CORES", "1")
    write_svs("a.svs", tissue(1024, 1280))
    in_readers(fault and f"at_each_chunk({fault!r})")
    # The model is slow on these tiles, which are alike, and not on the drawn one of its check.
    pause = "__import__('time').sleep(0.4 * bool(0 < x.mean((1, 2, 3)).std() < 0.1)) or "
    encoder = plugin("model", f"{'' if fault else pause}x.mean((2, 3))")
    exact = [] if fault else ["--exact"]
    summary = cli(f"extract a.svs --tile-encoder {encoder} --out out --device cpu", *exact).err
    assert re.search(said, summary), summary


def cohort_features(encoder, tiles=(8, 8, 7, 3), **options):
    for seed, count in enumerate(tiles):
        write_svs(f"slides/{seed}.svs", tissue(256, 256 * count, seed=seed))
    done = slidebench.extract("slides", encoder, "out", **options)
    return np.concatenate([read_h5(status.file)["features"] for status in done])


@pytest.mark.parametrize(("parameters", "expected"), [(10**8, [1, *[4] * 5]), (10**7, [5, 16])])
def test_batches_fill_across_slides(parameters, expected, monkeypatch):
    sizes, encode = [], TileModel.encode
    monkeypatch.setattr(engine, "_FLUSH_AFTER_S", 60)
    monkeypatch.setattr(
        TileModel, "encode", lambda m, tiles: sizes.append(sum(map(len, tiles))) or encode(m, tiles)
    )
    encoder = plugin("model", "x.mean((2, 3))", parameters=parameters)
    cohort_features(encoder, [1, 3, 2, 5, 1, 9], device="cpu")
    assert sorted(sizes) == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("shape", "side"), [((507, 507), 256), ((90, 100), 224)])
def test_resizing_by_matrices_is_pillows(shape, side, mode, device):
    tile = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype="uint8")
    expected = np.array(Image.fromarray(tile).resize((side, side), Image.Resampling[mode.upper()]))
    (found,) = resize_by_matrices(torch.tensor(tile[None], device=device), side, mode)
    errors = found.cpu().numpy().astype(int) - expected
    assert np.abs(errors).max() <= 2 and abs(errors.mean()) < 0.02
    assert (errors != 0).mean() < 0.2


@pytest.fixture
def transformer():
    """A plugin with five blocks, of which the last differs."""
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 5}
    torch.manual_seed(0)
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, **sizes)
    save_file(model.state_dict(), "vit.safetensors")
    spec = {"name": "vit", "build": TIMM, "input_px": 32, "weights": {"file": "vit.safetensors"}}
    spec["options"] = {"architecture": "vit_tiny_patch16_224", **sizes}
    Path("vit.py").write_text(f"import slidebench\nSPEC = slidebench.TileEncoderSpec(**{spec!r})")
    return "vit.py"


def test_the_blocks_of_a_transformer_are_compiled_and_not_its_layers():
    model = timm.create_model("vit_tiny_patch16_224", embed_dim=12, depth=4)
    assert repeated_blocks(model) == list(model.blocks)
    assert repeated_blocks(torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(5)))) == []


@pytest.mark.parametrize("fault", [None, "wrong", "no compiler", "fails later"])
def test_a_faulty_compilation_is_dropped(fault, transformer, monkeypatch, caplog):
    sizes = []

    def compiled(forward, tokens, **options):
        sizes.append(len(tokens))
        is_later = fault == "fails later" and list(Path("cache").rglob("*.h5"))
        if fault == "no compiler" or is_later:
            raise RuntimeError(fault)
        return forward(-tokens if fault == "wrong" else tokens, **options)

    monkeypatch.setattr(runners.DeviceRunner, "compiles", True)
    monkeypatch.setattr(torch, "compile", lambda forward, **_: partial(compiled, forward))
    monkeypatch.setattr(engine, "_MAX_UNWRITTEN_SLIDES", 0)
    caplog.set_level("INFO", "slidebench")
    run = partial(cohort_features, transformer, [3, 3, 30, 30], device="cpu")
    assert cosine(run(), run(exact=True)).min() > 0.999
    assert set(sizes) == {4} and ("uncompiled" in caplog.text) == bool(fault)


@needs_cuda
def test_cuda_compiles_and_keeps_the_features(transformer, caplog):
    caplog.set_level("INFO", "slidebench")
    run = partial(cohort_features, transformer, [30] * 10)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    found = run(device="cuda")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 1
    assert "float16" in caplog.text and "uncompiled" not in caplog.text
    assert cosine(found, run(exact=True, device="cpu")).min() > 0.9999


@needs_cuda
def test_overlapping_cuda_batches_do_not_mix():
    runner = runners.runner_for(torch.device("cuda"))

    def feed(first):
        memory, found = torch.empty(64, 507, 507, 3, dtype=torch.uint8), []
        with runner.pinned(memory):
            assert memory.is_pinned()
            for shade in range(first, first + 8):
                tiles = runner.receive(memory.fill_(shade), 256, exact=False)
                memory.fill_(255)
                found += set(runner.run(partial(tiles.flatten(1).amax, 1))[0].tolist())
        return found

    with ThreadPoolExecutor(8) as pool:
        assert np.ravel(list(pool.map(feed, range(0, 64, 8)))).tolist() == list(range(64))


@needs_cuda
def test_cuda_recovers_from_running_out_of_memory():
    hoard = "torch.empty(1 << 50 if len(x) > 2 else 1, device=x.device).numel()"
    encoder = plugin("hungry", f"x.mean((2, 3)) * {hoard}")
    assert len(cohort_features(encoder, [9], device="cuda")) == 9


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
