import math
import re
import subprocess
import sys
from functools import cache
from importlib.resources import files

import numpy as np
import pytest
import torch
import yaml
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import oracle
from slidebench import Bag, UserError
from slidebench.models.build import build_model, construct
from slidebench.models.device import torch_threads
from slidebench_plugins.slide_encoders import SPECS, elf, gigapath, layers, titan
from slidebench_plugins.slide_encoders.elf_pretraining import Views, pool_views

SPEC = {spec.name: spec for spec in SPECS}
PUBLISHED = ["elf", "titan", "chief", "gigapath", "prism", "feather"]
ELF_WIDTHS = [2560, 768, 1536, 1536, 1024]
TOLERANCE = 1e-4


def heavy(*values):
    return pytest.param(*values, marks=pytest.mark.heavy)


@cache
def recorded(name):
    return oracle.load("gigapath_slide" if name == "gigapath" else name)


def recorded_case(name, case_name):
    case = next(case for case in recorded(name)["cases"] if case["name"] == case_name)
    rule = case["inputs"]["features"]
    features = oracle.draw(rule["name"], rule)
    if "coords" not in case["inputs"]:
        return Bag(features), case["outputs"]
    grid = case["inputs"]["coords"]["grid"]
    cells = torch.arange(grid["n"]) * grid["stride"] % (grid["cols"] * grid["rows"])
    steps = torch.stack([cells // grid["rows"], cells % grid["rows"]], 1)
    coords = torch.tensor([grid["x0"], grid["y0"]]) + grid["step"] * steps
    return Bag(features, coords, case["options"]["tile_size_level0"]), case["outputs"]


def used_tensors(name):
    rules = recorded(name)["tensors"]
    return {key: oracle.draw(key, rule) for key, rule in rules.items() if rule["used"]}


def widths(name):
    return ELF_WIDTHS if name == "elf" else [SPEC[name].input_width]


def random_bag(tiles, width, seed=0):
    features = torch.randn(tiles, width, generator=torch.Generator().manual_seed(seed))
    side, index = math.isqrt(tiles) + 1, torch.arange(tiles)
    return Bag(features, 256 * torch.stack([index // side, index % side], 1), 256)


def with_readout(readout):
    return SPEC["gigapath"].model_copy(update={"options": {"readout": readout}})


def embed(model, *bags):
    with torch.inference_mode():
        return model(list(bags))


def assert_close(got, expected, tolerance=TOLERANCE):
    expected = np.ravel(expected)
    assert got.numel() == expected.size
    assert oracle.relative_error(got.detach(), expected) < tolerance


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Each model's file in its published layout, unused keys included. Some take 400 MB."""
    paths = {}

    def get(name):
        if name not in paths:
            # Drawing the unused tensors would take seconds; NaN shows that they stay unused.
            state = {
                key: oracle.draw(key, rule) if rule["used"] else torch.full(rule["shape"], math.nan)
                for key, rule in recorded(name)["tensors"].items()
            }
            folder = tmp_path_factory.mktemp(name)
            paths[name] = oracle.write_checkpoint(recorded(name), folder, state)
        return paths[name]

    yield get
    for path in paths.values():
        path.unlink()


@pytest.fixture(scope="module")
def model(checkpoint):
    return cache(lambda name: build_model(SPEC[name], checkpoint(name), widths(name)))


@pytest.mark.parametrize(
    ("name", "case", "output"),
    [
        ("elf", "conch_v1_5", "features_dim"),
        ("elf", "uni", "features_dim"),
        ("elf", "virchow2", "features_dim"),
        ("elf", "gigapath_or_h_optimus_0", "features_dim"),
        ("titan", "sparse_grid", "embedding"),
        ("titan", "colliding_cells", "embedding"),
        ("chief", "bag50", "WSI_feature"),
        ("gigapath", "tiles_37", "mean_final"),
        ("prism", "bag40", "image_embedding"),
        ("feather", "bag50", "embedding"),
    ],
)
def test_matches_upstream(model, name, case, output):
    bag, outputs = recorded_case(name, case)
    embedding = embed(model(name), bag)
    assert embedding.ndim == 1
    assert_close(embedding, outputs[output])


@pytest.mark.parametrize("name", PUBLISHED)
def test_parameter_count(model, name):
    assert sum(p.numel() for p in model(name).parameters()) == SPEC[name].parameters


@pytest.mark.parametrize("name", PUBLISHED)
def test_missing_and_misshapen_keys_are_refused_by_name(tmp_path, name):
    rules = {key: rule for key, rule in recorded(name)["tensors"].items() if rule["used"]}
    # An expanded tensor is saved as one number, which keeps these files small.
    state = {key: torch.zeros(()).expand(rule["shape"]) for key, rule in rules.items()}
    missing, *_, misshapen = rules
    del state[missing]
    state[misshapen] = torch.zeros(3)
    torch.save(state, tmp_path / "broken.pth")
    with pytest.raises(UserError) as refusal:
        build_model(SPEC[name], tmp_path / "broken.pth", widths(name))
    named = re.search(r"missing keys: (\S+); misshapen keys: (\S+) is \[3\]", str(refusal.value))
    assert missing.endswith(named[1])
    assert misshapen.endswith(named[2])


@pytest.mark.parametrize("name", ["elf", "titan", "chief", "gigapath", heavy("prism"), "feather"])
def test_one_tile_is_enough(model, name):
    embedding = embed(model(name), *(random_bag(1, width) for width in widths(name)))
    assert embedding.shape == ({"elf": 6144, "prism": 1280, "feather": 512}.get(name, 768),)
    assert embedding.isfinite().all()
    assert embedding.std() > 0


@pytest.mark.parametrize("name", ["elf", "titan", "chief", "gigapath", "feather"])
def test_chunk_sizes_do_not_change_the_embedding(model, monkeypatch, name):
    bags = [random_bag(45, width) for width in widths(name)]
    whole = embed(model(name), *bags)
    monkeypatch.setattr(layers, "CHUNK_TILES", 22)
    monkeypatch.setattr(elf, "CPU_CHUNK_TILES", 11)
    monkeypatch.setattr(titan, "CHUNK_QUERIES", 15)
    monkeypatch.setattr(gigapath, "CPU_CHUNK_SCORES", 1000)
    assert_close(embed(model(name), *bags), whole, 1e-5)


@pytest.mark.parametrize("name", ["elf", "titan", "chief", heavy("prism"), "feather"])
def test_tile_order_is_irrelevant(model, name):
    bag = random_bag(30, widths(name)[0])
    backwards = Bag(bag.features.flip(0), bag.coords.flip(0), bag.tile_size)
    assert_close(embed(model(name), backwards), embed(model(name), bag), 1e-5)


def test_elf_zscored_standardises_each_member_by_itself(checkpoint):
    zscored = build_model(SPEC["elf-zscored"], checkpoint("elf"), [2560, 1024])
    bags, outputs = zip(*(recorded_case("elf", case) for case in ("virchow2", "uni")), strict=True)
    members = [np.ravel(output["features_dim"]) for output in outputs]
    assert_close(embed(zscored, *bags), np.concatenate([(m - m.mean()) / m.std() for m in members]))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.names.add(operation.name().removeprefix("aten::"))
        return operation(*arguments, **(options or {}))


@cache
def pytorch_operators():
    text = (
        files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    )
    return {entry.partition("(")[0]: entry for entry in text.split("\n- func: ")[1:]}


def runs_on_mps(name):
    """By the installed PyTorch's own table of kernels."""
    entry = yaml.safe_load("  func: " + pytorch_operators()[name])
    backends = " ".join(entry.get("dispatch", ()))
    if "MPS" in backends or "Composite" in backends:
        return True
    delegate = entry.get("structured_delegate")
    return runs_on_mps(delegate) if delegate else not backends


def pooled_for_pretraining(pooler, bag):
    """ELF's 768-wide output, from a view that has every tile."""
    whole = Views(bag.features, torch.arange(len(bag.features)), own=0)
    queries, _ = pool_views(pooler, pooler, [whole])
    return queries[0, 0]


def test_elf_and_packed_bags_use_only_operators_that_mps_has(checkpoint, monkeypatch):
    """The CPU runs the branches that Apple's GPU would take."""
    pooler = build_model(SPEC["elf"], checkpoint("elf"), [1024]).requires_grad_(True)
    bag, outputs = recorded_case("elf", "uni")
    logits = torch.arange(5.0, requires_grad=True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with Operators() as used:
        embedding, weights = pooler([bag]), layers.softmax_by_bag(logits[:, None], [2, 3])
        (pooled_for_pretraining(pooler, bag).sum() + weights[0, 0]).backward()
    assert_close(embedding, outputs["features_dim"])
    assert_close(weights, torch.cat([part.softmax(0) for part in logits.detach().split([2, 3])]))
    assert "baddbmm" in used.names
    assert [name for name in used.names if not runs_on_mps(name)] == []


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.heavy
@pytest.mark.parametrize("name", PUBLISHED)
def test_no_tensor_is_quadratic_in_the_tiles(checkpoint, name):
    tiles = 8000
    model = build_model(SPEC[name], checkpoint(name), widths(name))
    if name == "titan":
        del model.blocks.modules_list[1:]
    if name == "gigapath":
        del model.encoder.layers[1:]
    bag = random_bag(tiles, widths(name)[0])
    with LargestTensor() as largest:
        assert model([bag]).isfinite().all()
    assert tiles < largest.size <= tiles * 3072 < tiles**2 / 2


@pytest.mark.parametrize("name", ["titan", "gigapath"])
def test_spatial_encoders_ask_for_coordinates(model, name):
    assert SPEC[name].needs_coords
    with pytest.raises(UserError, match="coordinates"):
        embed(model(name), Bag(torch.ones(3, SPEC[name].input_width)))


def test_a_second_input_is_not_dropped_silently(model):
    with pytest.raises(UserError, match="one tile encoder, not 2"):
        embed(model("chief"), random_bag(3, 768), random_bag(3, 768))


def test_specs_do_not_load_torch():
    code = "import sys, slidebench_plugins.slide_encoders; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("case", ["conch_v1_5", "uni", "virchow2", "gigapath_or_h_optimus_0"])
def test_elf_attention_and_normed_output_match_upstream(model, case):
    bag, outputs = recorded_case("elf", case)
    assert_close(model("elf").attention([bag])[0], outputs["attention_weights"])
    assert_close(pooled_for_pretraining(model("elf"), bag), outputs["features"])


@pytest.mark.parametrize("threads", [1, 2])
def test_elf_matches_upstream_by_products_and_by_convolution(model, threads):
    """One thread multiplies, as a GPU does, and several convolve."""
    bag, outputs = recorded_case("elf", "uni")
    with torch_threads(threads):
        assert_close(embed(model("elf"), bag), outputs["features_dim"])


def test_elf_joins_its_five_inputs_in_the_published_order(model):
    case_of = {"conch-v1.5": "conch_v1_5", "uni": "uni", "virchow2": "virchow2"}
    assert SPEC["elf"].inputs == ("virchow2", "conch-v1.5", "h-optimus-0", "gigapath", "uni")
    cases = [
        recorded_case("elf", case_of.get(name, "gigapath_or_h_optimus_0"))
        for name in SPEC["elf"].inputs
    ]
    expected = np.concatenate([outputs["features_dim"] for _, outputs in cases])
    assert_close(embed(model("elf"), *(bag for bag, _ in cases)), expected)


def test_elf_takes_other_widths_and_unequal_bags(checkpoint):
    model = build_model(SPEC["elf"], checkpoint("elf"), [384, 2048])
    bags = [random_bag(9, 384), random_bag(14, 2048)]
    attention = model.attention(bags)
    assert [float(weights.sum()) for weights in attention] == pytest.approx([1, 1])
    pooled = [weights @ bag.features for weights, bag in zip(attention, bags, strict=True)]
    assert_close(embed(model, *bags), torch.cat(pooled))


@pytest.mark.parametrize("snapshot", [False, True])
@pytest.mark.parametrize("prefix", ["", "module.", "momentum_enc.", "module.momentum_enc."])
def test_elf_loads_with_or_without_each_wrapper(tmp_path, snapshot, prefix):
    state = {prefix + k.removeprefix("momentum_enc."): v for k, v in used_tensors("elf").items()}
    if snapshot:
        state = {
            "epoch": 299,
            "state_dict": state,
            "best_site_auc": np.float64(0.9),
            "best_balanced_acc": np.float32(0.8),
            "optimizer": {"state": {0: {"step": torch.tensor(1.0)}}, "param_groups": []},
        }
    torch.save(state, tmp_path / "elf.pth")
    bag, outputs = recorded_case("elf", "uni")
    model = build_model(SPEC["elf"], tmp_path / "elf.pth", [1024])
    assert_close(embed(model, bag), outputs["features_dim"])


def test_chief_attention_matches_upstream(model):
    bag, outputs = recorded_case("chief", "bag50")
    (weights,) = model("chief").attention([bag])
    assert_close(weights, torch.tensor(outputs["attention_raw"]).softmax(0))


def test_feather_attention_gives_the_upstream_embedding(model):
    bag, outputs = recorded_case("feather", "bag50")
    (weights,) = model("feather").attention([bag])
    assert_close(weights @ model("feather").patch_embed(bag.features), outputs["embedding"])


def test_feather_ignores_a_classifier(tmp_path):
    state = used_tensors("feather") | {"model.classifier.weight": torch.ones(108, 512)}
    path = oracle.write_checkpoint(recorded("feather"), tmp_path, state)
    bag, outputs = recorded_case("feather", "bag50")
    assert_close(embed(build_model(SPEC["feather"], path, [768]), bag), outputs["embedding"])


def test_titan_ignores_the_origin_and_all_zero_cells(model):
    bag, outputs = recorded_case("titan", "sparse_grid")
    features = torch.cat([bag.features, torch.zeros(1, 768)])
    coords = torch.cat([bag.coords, bag.coords.amax(0, keepdim=True) + 5000]) + 70_001
    assert_close(embed(model("titan"), Bag(features, coords, bag.tile_size)), outputs["embedding"])


@pytest.mark.parametrize("case", ["tiles_37", heavy("tiles_1100")])
@pytest.mark.parametrize("readout", gigapath.READOUTS)
def test_gigapath_readouts_match_upstream(checkpoint, case, readout):
    bag, outputs = recorded_case("gigapath", case)
    model = build_model(with_readout(readout), checkpoint("gigapath"), [1536])
    assert_close(embed(model, bag), outputs[readout])


@pytest.mark.heavy
@pytest.mark.parametrize("readout", ["mean_final", "cls_final"])
def test_gigapath_matches_upstream_across_its_second_segment_length(checkpoint, readout):
    bag, outputs = recorded_case("gigapath", "tiles_5850_two_layers")
    model = build_model(with_readout(readout), checkpoint("gigapath"), [1536])
    del model.encoder.layers[2:]
    assert_close(embed(model, bag), outputs[readout])


@pytest.mark.parametrize("length", [2, 8, 9, 21, 43])
def test_dilated_attention_equals_explicit_zero_padding(monkeypatch, length):
    """Short segments stand in for the long ones, which no recorded case crosses."""
    branches = ((8, 1), (11, 2), (14, 4), (19, 8), (40, 16))
    monkeypatch.setattr(gigapath, "BRANCHES", branches)
    generator = torch.Generator().manual_seed(length)
    queries, keys, values = 2 * torch.randn(3, 16, length, 4, generator=generator)
    padded_keys, padded_values = functional.pad(torch.stack([keys, values]), (0, 0, 0, 64))
    expected = torch.empty_like(values)
    for head, token in np.ndindex(16, length):
        # Merging by log-sum-exp is one softmax over every branch's keys, repeats included.
        seen = []
        for segment, dilation in branches:
            segment, offset = min(segment, length), head // (16 // dilation)
            if token % segment % dilation == offset:
                slots = range(offset, math.ceil(segment / dilation) * dilation, dilation)
                seen += [token - token % segment + s if s < segment else -1 for s in slots]
        weights = (padded_keys[head, seen] @ queries[head, token] / 2).softmax(0)
        expected[head, token] = weights @ padded_values[head, seen]
    assert_close(gigapath.dilated_attention(queries, keys, values), expected, 1e-5)


def test_gigapath_lists_its_readouts_after_a_wrong_one(checkpoint):
    with pytest.raises(UserError, match=r"--set readout: .*mean_final.*not 'mean'"):
        build_model(with_readout("mean"), checkpoint("gigapath"), [1536])


def prism_round(state, part, source, target):
    old, new = (f"perceiver.layers.{index}.{part}." for index in (source, target))
    return {key.replace(old, new): value for key, value in state.items() if old in key}


@pytest.mark.parametrize("keep_first_names", [True, False])
def test_prism_finds_shared_modules_under_any_round(model, keep_first_names):
    first = model("prism").state_dict()
    state = first | prism_round(first, "tf", 0, 7) | prism_round(first, "xattn", 1, 7)
    if not keep_first_names:
        state = {k: v for k, v in state.items() if ".0.tf." not in k and ".1.xattn." not in k}
    converted = model("prism").convert_checkpoint(state)
    assert converted.keys() == first.keys()
    assert all(converted[key] is first[key] for key in first)


def test_prism_refuses_shared_modules_that_differ(model):
    state = model("prism").state_dict()
    state["perceiver.layers.3.tf.0.ff.norm.bias"] = torch.ones(1280)
    with pytest.raises(UserError, match=r"layers\.3\.tf\.0\.ff\.norm\.bias differs"):
        model("prism").convert_checkpoint(state)


@pytest.mark.parametrize("name", ["titan", "gigapath", "prism"])
def test_a_transformer_keeps_its_embedding_under_autocast(name):
    on_gpu = torch.cuda.is_available()
    device, dtype, tiles = ("cuda", torch.float16, 3000) if on_gpu else ("cpu", torch.bfloat16, 5)
    if name != "gigapath" and not on_gpu:
        pytest.skip("no GPU")
    model = construct(SPEC[name], (widths(name),), seed=0).eval().to(device)
    bag = random_bag(tiles, widths(name)[0])
    bag = Bag(bag.features.to(device), bag.coords, bag.tile_size)
    expected = embed(model, bag)
    with torch.autocast(device, dtype):
        found = embed(model, bag).float()
    assert 0 < (found - expected).norm() / expected.norm() < (0.005 if on_gpu else 0.05)
