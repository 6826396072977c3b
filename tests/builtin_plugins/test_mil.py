import math
import re
from dataclasses import dataclass
from functools import cache

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import oracle
from devices import DEVICES
from slidebench import Bag, UserError
from slidebench.models.build import construct
from slidebench_plugins.mil import SPECS, wikg

SPEC = {spec.name: spec for spec in SPECS}
WITH_ATTENTION = [name for name in SPEC if name != "wikg"]
SMALL = {"width": 16, "gate_width": 8, "query_width": 8, "landmarks": 8}


@dataclass
class Label:
    kind: str
    value: torch.Tensor
    weight: float = 1.0

    def loss(self, logits):
        if self.kind == "classes":
            return self.weight * functional.cross_entropy(logits, self.value)
        if self.kind == "biomarkers":
            known = (self.value >= 0).float()
            return functional.binary_cross_entropy_with_logits(logits, self.value.float(), known)
        if self.kind == "regression":
            return (logits[0] - self.value).square()
        return self.value[0] * logits[0].exp() - self.value[1] * logits[0]


def of_class(number, weight=1.0):
    return Label("classes", torch.tensor(number), weight)


TARGETS = {
    "classes": (3, of_class(1)),
    "biomarkers": (4, Label("biomarkers", torch.tensor([1, 0, -1, 1]))),
    "regression": (1, Label("regression", torch.tensor(0.7))),
    "survival": (1, Label("survival", torch.tensor([0.4, 1.0]))),
}


def build(name, widths, outputs, **options):
    spec = SPEC[name].model_copy(update={"options": {**SPEC[name].options, **options}})
    return construct(spec, (widths, outputs), seed=0)


def small(name, outputs=3, widths=(12,), **options):
    sizes = {key: size for key, size in SMALL.items() if key in SPEC[name].options}
    return build(name, widths, outputs, **{**sizes, **options})


def random_bags(tiles, width=12, seed=0):
    return [Bag(torch.randn(tiles, width, generator=torch.Generator().manual_seed(seed)))]


def loss_of(model, bags, label):
    return model.loss(bags, label) if hasattr(model, "loss") else label.loss(model(bags))


# The originals' outputs, recorded with made-up weights.

GATE_KEYS = {
    "attention_V": "attention_a",
    "attention_U": "attention_b",
    "attention_weights": "attention_c",
}
KEYS = {
    "clam": {
        r"attention_net\.0": "embed.0",
        r"attention_net\.3": "gate",
        r"instance_classifiers\.\d": "instance_head",
        r"classifiers(\.\d)?": "head",
    },
    "dsmil": {
        r"i_classifier\.fc\.0": "tile_head",
        r"b_classifier\.q": "query",
        r"b_classifier\.fcc": "head",
    },
    "transmil": {
        "cls_token": "class_token",
        r"pos_layer\.proj\.": "position.0.",
        r"pos_layer\.proj": "position.",
        "_fc1": "embed",
        "_fc2": "head",
        "layer1": "first",
        "layer2": "second",
        r"attn\.to_": "",
        r"attn\.res_conv": "value_filter",
    },
    "dtfd": {
        r"^classifier\.fc": "first.head",
        r"^attention\.": "first.gate.",
        r"att_classifier\.classifier\.fc": "second.head",
        r"att_classifier\.attention": "second.gate",
        r"dim_reduction\.fc1": "embed.0",
        **GATE_KEYS,
    },
    "ilra": {
        "gab_blocks": "layers",
        "latent": "latents",
        "project_forward": "gather",
        "project_backward": "spread",
        r"pooling\.S": "query",
        r"pooling\.mha": "pool",
        "multihead_attn": "attend",
        "fc_q": "to_queries",
        "fc_k": "to_keys",
        "fc_v": "to_values",
        "fc_o": "refine",
        "ln0": "first_norm",
        "ln1": "second_norm",
        "classifier": "head",
    },
    "rrt": {
        "patch_to_emb": "embed",
        r"online_encoder\.": "",
        r"layers\.0": "within",
        "cr_msa": "across",
        r"attn\.phi": "directions",
        r"attn\.attn": "attend",
        r"\.proj\.": ".out.0.",
        r"\.pe\.": ".query_filter.",
        r"pool_fn\.attention\.attention": "score",
        "predictor": "head",
    },
    "wikg": {
        "_fc1": "embed",
        "W_head": "to_heads",
        "W_tail": "to_tails",
        "linear1": "from_sums",
        "linear2": "from_products",
        "^fc": "head",
    },
}


@cache
def recorded_weights(file):
    """Give the weights our names. Layers that the original has for each class are joined."""
    parts = {}
    for key, rule in oracle.load(file)["tensors"].items():
        if rule["used"]:
            ours = key
            for pattern, replacement in KEYS[file.split("_")[0]].items():
                ours = re.sub(pattern, replacement, ours)
            parts.setdefault(ours, []).append(oracle.draw(key, rule))
    return {key: torch.cat(tensors) for key, tensors in parts.items()}


def recorded(name, case_name, file=None, outputs=3, **options):
    """Return the model with the recorded weights, the case's bags, its options and its outputs."""
    file = file or name.replace("-", "_")
    case = next(case for case in oracle.load(file)["cases"] if case["name"] == case_name)
    rule = case["inputs"]["features"]
    model = build(name, [rule["shape"][1]], outputs, **options).eval().requires_grad_(False)
    weights, own = recorded_weights(file), dict(model.named_parameters())
    assert weights.keys() - {"within.attend.query_filter.bias"} == own.keys()
    for key, parameter in own.items():
        parameter.copy_(weights[key].view_as(parameter))
    expected = {key: torch.tensor(values) for key, values in case["outputs"].items()}
    return model, [Bag(oracle.draw(rule["name"], rule))], case["options"], expected


def assert_matches(got, expected):
    assert oracle.relative_error(got, expected.flatten()) < 1e-4


@pytest.mark.parametrize("name", ["clam-sb", "clam-mb"])
@pytest.mark.parametrize("case", ["bag50", "bag50_subtyping", "bag11_subtyping"])
@pytest.mark.parametrize(("loss", "key"), [("ce", "instance_loss"), ("svm", "instance_loss_svm")])
def test_clam_matches_the_original(name, case, loss, key):
    model, bags, options, expected = recorded(
        name, case, instance_loss=loss, subtyping="subtyping" in case
    )
    label = of_class(options["label"])
    branches = expected["attention_raw"].view(-1, len(bags[0].features)).expand(3, -1)
    assert_matches(model(bags), expected["logits"])
    assert_matches(model.attention(bags)[0], branches[expected["logits"].argmax()].softmax(0))
    bag_loss = label.loss(expected["logits"])
    assert_matches((model.loss(bags, label) - 0.7 * bag_loss) / 0.3, expected[key])


def test_dsmil_matches_the_original():
    model, bags, options, expected = recorded("dsmil", "bag50")
    logits = expected["bag_logits"]
    assert_matches(model(bags), logits)
    assert_matches(model.tile_head(bags[0].features), expected["tile_logits"])
    assert_matches(model.attention(bags)[0], expected["attention"].view(50, 3)[:, logits.argmax()])
    assert_matches(model.loss(bags, of_class(options["label"])), expected["loss"])


def test_dsmil_predicts_its_authors_sigmoids_also_after_reloading():
    model, bags, _, expected = recorded("dsmil", "bag50")
    sigmoids = expected["bag_logits"].sigmoid()
    model.loss(bags, Label("biomarkers", torch.tensor([1, 0, 1])))
    assert_matches(model(bags).sigmoid(), sigmoids)
    model.loss(bags, of_class(0))
    reloaded = build("dsmil", [512], 3).requires_grad_(False)
    reloaded.load_state_dict(model.state_dict())
    assert_matches(reloaded(bags).softmax(0), sigmoids / sigmoids.sum())


@pytest.mark.parametrize("distil", ["afs", "maxs", "maxmins"])
def test_dtfd_matches_the_original(distil):
    model, bags, options, expected = recorded("dtfd", distil, outputs=2, distil=distil)
    assert_matches(model.attention(bags)[0], expected["attention_raw"].softmax(0))
    # In this order, dealing the tiles out gives the recorded pseudo-bags.
    order = [options["pseudo_bags"][tile % 4][tile // 4] for tile in range(50)]
    dealt = [Bag(bags[0].features[order])]
    assert_matches(model(dealt), expected["tier2_logits"])
    for number in (0, 1):
        first = -expected["tier1_logits"].view(4, 2).log_softmax(1)[:, number].mean()
        second = -expected["tier2_logits"].log_softmax(0)[number]
        assert_matches(model.loss(dealt, of_class(number)), first + second)


@pytest.mark.parametrize(
    ("name", "case", "settings"),
    [
        ("transmil", "bag50", {}),
        ("transmil", "bag700", {}),
        ("ilra", "bag50", {}),
        ("ilra", "bag50", {"file": "ilra_rank2", "latents": 2, "layer_norm": False}),
        ("rrt", "bag50", {}),
        ("rrt", "bag700", {}),
        ("rrt", "bag1100_tanh_shortcut", {"pool_activation": "tanh", "shortcut": True}),
        ("wikg", "bag50", {}),
    ],
)
def test_a_model_without_a_loss_matches_the_original(name, case, settings):
    model, bags, _, expected = recorded(name, case, **settings)
    embeddings = []
    model.head.register_forward_pre_hook(lambda _, inputs: embeddings.extend(inputs))
    assert_matches(model(bags), expected["logits"])
    assert_matches(embeddings[0], expected["embedding"])


# What all of them promise.


@pytest.mark.parametrize("name", SPEC)
def test_every_kind_of_target_trains_on_bags_from_one_tile_up(name):
    for kind in SPEC[name].fits:
        outputs, label = TARGETS[kind]
        model = small(name, outputs)
        for tiles in (1, 2, 3, 7, 70) if kind == "classes" else (1, 70):
            bags = random_bags(tiles)
            loss = loss_of(model, bags, label)
            loss.backward()
            assert loss.shape == () and loss.isfinite()
            assert model(bags).shape == (outputs,)
        untrained = {key for key, weights in model.named_parameters() if weights.grad is None}
        idle = {"instance_head.weight", "instance_head.bias"} if kind != "classes" else set()
        assert untrained <= idle
        assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


@pytest.mark.parametrize("name", SPEC)
def test_a_prediction_depends_on_nothing_but_the_case(name):
    model, bags = small(name).eval(), random_bags(70)
    first = model(bags)
    model(random_bags(9, seed=1))
    torch.manual_seed(1)
    assert torch.equal(model(bags), first)


@pytest.mark.parametrize("name", SPEC)
def test_inputs_are_joined_tile_by_tile(name):
    model, [bag] = small(name, widths=[5, 7]).eval(), random_bags(10)
    left, right = bag.features.split([5, 7], 1)
    assert torch.equal(model([Bag(left), Bag(right)]), small(name).eval()([bag]))
    with pytest.raises(UserError, match="10 tiles from one and 9"):
        model([Bag(left), Bag(right[:9])])


@pytest.mark.parametrize("name", WITH_ATTENTION)
def test_attention_gives_each_input_one_weight_a_tile(name):
    model = small(name, widths=[12, 12]).eval()
    for tiles in (1, 70):
        with torch.inference_mode():
            first, second = model.attention(random_bags(tiles) * 2)
        assert first.shape == (tiles,) and torch.equal(first, second)
        assert first.min() > 0 and float(first.sum()) == pytest.approx(1)
    assert first.max() > first.min()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SPEC)
def test_bfloat16_stays_near_float32(name, device):
    model, [bag] = small(name).to(device).eval(), random_bags(70)
    halves = [Bag(bag.features.half().to(device))]
    label = Label("classes", torch.tensor(1, device=device))
    with torch.autocast(device, torch.bfloat16):
        logits, loss = model(halves), loss_of(model, halves, label)
    loss.backward()
    assert logits.dtype == loss.dtype == torch.float32
    assert torch.allclose(logits.cpu(), small(name).eval()([bag]), atol=0.05)
    assert all(weights.grad.isfinite().all() for weights in model.parameters())


@pytest.mark.parametrize("name", ["clam-sb", "clam-mb", "dsmil", "dtfd"])
def test_a_class_weight_scales_the_whole_loss(name):
    model, bags = small(name).eval(), random_bags(20)
    assert torch.isclose(model.loss(bags, of_class(2, 3.0)), 3 * model.loss(bags, of_class(2)))


class Watch(TorchDispatchMode):
    """This notes every operation, and the largest tensor that one makes."""

    def __init__(self):
        super().__init__()
        self.operations, self.largest = set(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        made = function(*args, **(kwargs or {}))
        self.operations.add(function.overloadpacket.__name__)
        sizes = [leaf.numel() for leaf in tree_leaves(made) if torch.is_tensor(leaf)]
        self.largest = max([self.largest, *sizes])
        return made


@pytest.mark.heavy
@pytest.mark.parametrize("name", SPEC)
def test_a_step_makes_no_tensor_off_the_device_and_reads_none_back(name):
    model, bags, label = small(name), random_bags(70), of_class(1)
    # The standard loss is not the model's work.
    label.loss = lambda logits: logits.logsumexp(0)
    # A tensor that is made without naming a device lands on "meta", and spoils the result.
    with Watch() as watch, torch.device("meta"):
        loss = loss_of(model, bags, label)
        weights = model.attention(bags)[0] if name in WITH_ATTENTION else loss
    assert loss.isfinite() and weights.isfinite().all()
    assert not watch.operations & {"_local_scalar_dense", "nonzero", "lift_fresh"}


@pytest.mark.heavy
@pytest.mark.parametrize("name", SPEC)
def test_no_tensor_grows_with_the_square_of_the_tiles(name, monkeypatch):
    monkeypatch.setattr(wikg, "SCORES_AT_ONCE", 2**20)
    with Watch() as watch:
        loss_of(small(name), random_bags(20_000), of_class(1)).backward()
    assert watch.largest < 20_000 * 200


# What is special to one of them.


def test_clam_halves_a_bag_that_is_smaller_than_its_sample():
    model, bags, label = small("clam-sb").eval(), random_bags(5), of_class(1)
    two_a_side = small("clam-sb", instance_tiles=2).eval()
    assert torch.equal(model.loss(bags, label), two_a_side.loss(bags, label))
    one = random_bags(1)
    assert torch.isclose(model.loss(one, label), 0.7 * label.loss(model(one)))


@pytest.mark.parametrize(("classes", "subtyping"), [(2, False), (3, True)])
def test_clam_takes_more_than_two_classes_as_subtypes(classes, subtyping):
    bags, label = random_bags(20), of_class(1)
    chosen = small("clam-sb", classes, subtyping=subtyping).eval().loss(bags, label)
    assert torch.equal(small("clam-sb", classes).eval().loss(bags, label), chosen)


def test_dtfd_shuffles_in_training_and_keeps_its_tiers_apart():
    model, bags = small("dtfd"), random_bags(40)
    assert not torch.equal(model(bags), model(bags))
    model(bags).sum().backward()
    trained = {key.split(".")[0] for key, p in model.named_parameters() if p.grad is not None}
    assert trained == {"second"}


def test_dsmil_can_give_each_biomarker_only_its_own_features():
    model = build("dsmil", [12], 3000, mix_outputs=False)
    [bag] = random_bags(1)
    assert torch.allclose(model([bag]), model.head(bag.features[0]), atol=1e-6)


def test_rrt_has_ordinary_gradients_where_a_region_is_uniform():
    tiles = torch.zeros(256, 16, requires_grad=True)
    layer = small("rrt").across.eval()
    torch.nn.init.ones_(layer.norm.bias)
    (layer(tiles) * random_bags(256, 16)[0].features).sum().backward()
    assert tiles.grad.abs().max() < 1e3


@pytest.mark.heavy
def test_wikg_in_pieces_has_the_same_logits_and_gradients(monkeypatch):
    def step():
        model = small("wikg").eval()
        logits = model(random_bags(50))
        logits[0].backward()
        return torch.cat([logits.detach(), *(p.grad.flatten() for p in model.parameters())])

    whole = step()
    monkeypatch.setattr(wikg, "SCORES_AT_ONCE", 7 * 50)
    monkeypatch.setattr(wikg, "TILES_AT_ONCE", 16)
    assert_matches(step(), whole)


@pytest.mark.parametrize(
    ("name", "outputs", "options", "message"),
    [
        ("clam-sb", 2, {"instance_loss": "hinge"}, "'svm' or 'ce'"),
        ("clam-mb", 2, {"subtyping": "no"}, "subtyping"),
        ("clam-sb", 2, {"bag_weight": math.nan}, "bag_weight"),
        ("transmil", 2, {"width": 20}, "multiple of 8"),
        ("dsmil", 3000, {}, "mix_outputs=false"),
        ("dtfd", 3, {"distil": "maxs"}, "cannot stand for 3"),
        ("ilra", 2, {"latents": 0}, "latents"),
        ("rrt", 2, {"taps": 4}, "must be odd"),
        ("wikg", 2, {"neighbours": 1.5}, "neighbours"),
    ],
)
def test_a_bad_option_is_refused(name, outputs, options, message):
    with pytest.raises(UserError, match=message):
        small(name, outputs, **options)
