import math
import pkgutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

from slidebench import Bag, Biomarker, PretrainingData, Profile, UserError
from slidebench.models.build import build_model
from slidebench.plugin.code import check_options
from slidebench.plugin.interface import Schedule
from slidebench.training.pretraining import check_pretraining
from slidebench_plugins.knowledge import embed
from slidebench_plugins.slide_encoders import SPECS, elf_pretraining, layers, titan
from slidebench_plugins.slide_encoders.elf_pretraining import draw_views, membership

SPEC = {spec.name: spec for spec in SPECS}
MARBLES = [name for name in SPEC if name.startswith("marble")]
BIOMARKERS = [Biomarker(gene, "mutation") for gene in ("EGFR", "KRAS", "STK11", "TP53")]
MEMBERS = [[0, 1], [], [1], [3, 2, 0], [2], [1, 3]]
GENOMICS = PretrainingData(
    widths=[12],
    tiles=[3] * 6,
    profiles=[
        Profile(tuple(BIOMARKERS[item] for item in items), panel=panel, sample_type=kind)
        for items, panel, kind in zip(
            MEMBERS, "aabbab", ["Primary", "Metastasis", None] * 2, strict=True
        )
    ],
)


@pytest.fixture(autouse=True)
def small_and_seeded(monkeypatch):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    monkeypatch.setattr(titan, "DEPTH", 2)
    monkeypatch.setattr(titan, "WIDTH", 48)
    monkeypatch.setattr(embed, "check", lambda *_, **__: None)
    monkeypatch.setattr(embed, "biomarker_texts", made_up(4, 16, MEMBERS))
    monkeypatch.setattr(embed, "mutant_proteins", made_up(3, 8, [[0, 0, 1], [], [], [2], [], [1]]))
    monkeypatch.setattr(embed, "patient_summaries", made_up(6, 16, [[row] for row in range(6)]))
    yield
    torch.set_num_threads(threads)


def made_up(items, width, members, seed=0):
    vectors = np.random.default_rng(seed).normal(size=(items, width)).astype(np.float32)
    return lambda *_: embed.Knowledge(vectors, members, ["made up"])


def encoder_for(name, widths, **options):
    check_options(SPEC[name].build, SPEC[name].options | options)
    return pkgutil.resolve_name(SPEC[name].build)(widths, **SPEC[name].options | options)


def objective_for(name, data, **changes):
    pretrain = SPEC[name].pretrain
    _, options = Schedule.take_from(pretrain.options | changes)
    changed = pretrain.model_copy(update={"options": pretrain.options | changes})
    spec = SPEC[name].model_copy(update={"pretrain": changed})
    check_pretraining(spec, replace(data, widths=[], tiles=[]))
    build = pkgutil.resolve_name(pretrain.build)
    return build(encoder_for(name, data.widths), data, **options)


def cases_of(lengths, widths):
    cases = []
    for length in lengths:
        cells = torch.randperm(400)[:length]
        coords = torch.stack([cells // 20, cells % 20], 1) * 256
        cases.append([Bag(torch.randn(length, width), coords, 256) for width in widths])
    return cases


def close(got, expected):
    torch.testing.assert_close(got, expected, atol=3e-5, rtol=1e-4)


def same_with_gradients(model, got, expected):
    close(got, expected)
    direction = torch.randn_like(got)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    ours, theirs = (
        torch.autograd.grad(output, parameters, direction, materialize_grads=True)
        for output in (got, expected)
    )
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-3)


def train(objective, cases, steps, rate):
    optimiser = torch.optim.AdamW(objective.parameters(), rate, fused=True)
    losses = []
    for _ in range(steps):
        optimiser.zero_grad()
        loss = objective(torch.arange(len(cases)), cases)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def direct_gate(gate, tiles):
    a, b, c = gate.attention_a[0], gate.attention_b[0], gate.attention_c
    return c(a(tiles).tanh() * b(tiles).sigmoid())[:, 0]


def direct_head(head, vector):
    projected = head.project(vector)
    return head.norm(projected + head.refine[1](functional.gelu(projected)))


def direct_agata(model, tiles):
    keys = functional.gelu(model.to_keys(tiles))
    values = functional.gelu(model.to_values(keys))
    outputs = [(keys @ query / math.sqrt(320)).softmax(0) @ values for query in model.queries]
    return direct_head(model.head, sum(outputs) / 16)


def direct_nce(queries, keys, temperature):
    cosines = functional.cosine_similarity(queries[:, None], keys[None], dim=2)
    scores = (cosines / temperature).exp()
    return -(scores.diag() / scores.sum(1)).log().mean()


def direct_biomarker_set(side, row):
    items = [side.mlp[2](side.mlp[0](side.vectors[item]).relu()) for item in side.members[row]]
    tokens = torch.stack([*items, side.null_token[0], side.embed_metadata(side.metadata[row])])
    attention, heads = side.attention, []
    for head in range(8):
        query = attention.query @ attention.to_queries[head]
        keys, values = tokens @ attention.to_keys[head], tokens @ attention.to_values[head]
        heads.append((keys @ query / math.sqrt(len(query))).softmax(0) @ values)
    return attention.to_output(torch.cat(heads))


def direct_multihot(side, row):
    return side.mlp(torch.tensor([float(item in MEMBERS[row]) for item in range(4)]))


def direct_summary(side, row):
    return torch.tensor(embed.patient_summaries().vectors[row])


def direct_elf(model, tiles):
    tiles = model.norm(functional.interpolate(tiles[None], 768, mode="linear", align_corners=True))[
        0
    ]
    logits = [direct_gate(gate, tiles[:, head::8]) for head, gate in enumerate(model.attn)]
    return (sum(logits) / 8).softmax(0) @ tiles


def both_views(views):
    return views.tiles[: len(views.tiles) - views.own], views.tiles[views.own :]


def test_abmil_follows_its_equations():
    model, (bags,) = encoder_for("abmil", [5, 7]), cases_of([9], [5, 7])
    tiles = model.embed[0](torch.cat([bag.features for bag in bags], 1)).relu()
    weights = direct_gate(model.gate, tiles).softmax(0)
    same_with_gradients(model, model(bags), weights @ tiles)
    close(model.attention(bags), [weights, weights])


def test_agata_follows_its_equations_on_the_class_token():
    model, (bags,) = encoder_for("agata", [2560]).eval(), cases_of([9], [2560])
    same_with_gradients(model, model(bags), direct_agata(model, bags[0].features[:, :1280]))
    assert model(bags).shape == (256,)
    close(model.attention(bags)[0].sum(), torch.tensor(1.0))


@pytest.mark.parametrize("bounded", [False, True])
def test_titan_like_equals_the_published_architecture(monkeypatch, bounded):
    if bounded:
        monkeypatch.setattr(titan, "GROUP_TOKENS", 24)
        monkeypatch.setattr(titan, "CPU_CHUNK_SCORES", 1000)
    model, cases = encoder_for("titan-like", [10]), cases_of([9, 1, 30, 11], [10])
    expected = torch.stack([titan.Titan.forward(model, bags) for bags in cases])
    same_with_gradients(model, model.forward_batch(cases), expected)


@pytest.mark.parametrize("name", ["abmil", "agata", "titan-like"])
@pytest.mark.parametrize(("lengths", "dense"), [([4, 4], 0), ([40, 3, 1], 0), ([3, 1, 40], 999)])
def test_a_batch_equals_its_cases(monkeypatch, name, lengths, dense):
    monkeypatch.setattr(layers, "DENSE_WEIGHTS", dense)
    monkeypatch.setattr(layers, "CPU_RUN_TILES", 30)
    model, cases = encoder_for(name, [5, 7]).eval(), cases_of(lengths, [5, 7])
    same_with_gradients(model, model.forward_batch(cases), torch.stack(list(map(model, cases))))


@pytest.mark.parametrize("name", ["abmil", "agata", "titan-like"])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_features_give_nearly_the_same_embedding(name, autocast):
    model, cases = encoder_for(name, [5, 7]).eval(), cases_of([6, 5], [5, 7])
    halved = [[replace(bag, features=bag.features.half()) for bag in bags] for bags in cases]
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        got = model.forward_batch(halved).float()
    got.sum().backward()
    assert functional.cosine_similarity(got, model.forward_batch(cases)).min() > 0.999


def bytes_kept_for_backward(compute):
    sizes = []

    def keep(tensor):
        sizes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        compute()
    return sum(sizes)


def test_titan_like_keeps_nothing_quadratic_for_the_backward_pass(monkeypatch):
    monkeypatch.setattr(titan, "CPU_CHUNK_SCORES", 12 * 200 * 100)
    model, (short, long) = encoder_for("titan-like", [4]), cases_of([199, 399], [4])
    kept = [bytes_kept_for_backward(lambda bags=bags: model(bags)) for bags in (short, long)]
    assert kept[1] < 3 * kept[0]
    monkeypatch.setattr(titan, "GROUP_TOKENS", 100)
    assert bytes_kept_for_backward(lambda: model(long)) < kept[1] / 100


def test_elf_keeps_no_tiles_of_a_large_batch_for_the_backward_pass(monkeypatch):
    monkeypatch.setattr(elf_pretraining, "CPU_CHUNK_TILES", 8)
    objective = objective_for("elf-scratch", PretrainingData([8], []))
    short, long = (
        bytes_kept_for_backward(lambda n=n: objective(torch.arange(2), cases_of([n, n], [8])))
        for n in (50, 200)
    )
    assert short == long


def test_mistakes_are_named():
    with pytest.raises(UserError, match="3 tiles from one and 4 from another"):
        encoder_for("abmil", [2, 2])([Bag(torch.ones(3, 2)), Bag(torch.ones(4, 2))])
    with pytest.raises(UserError, match="queries"):
        encoder_for("agata", [2], queries=0)
    with pytest.raises(UserError, match="text_weight"):
        objective_for("marble", GENOMICS, text_weight=2)
    with pytest.raises(UserError, match="no pretraining patient"):
        objective_for("marble-multihot", replace(GENOMICS, profiles=[Profile(())] * 6))


@pytest.mark.parametrize(
    ("name", "shares", "direct_side"),
    [
        ("marble", [0.5, 0.5], direct_biomarker_set),
        ("marble-llm", [1], direct_biomarker_set),
        ("marble-plm", [1], direct_biomarker_set),
        ("marble-multihot", [1], direct_multihot),
        ("marble-summary", [1], direct_summary),
    ],
)
def test_marble_follows_its_equations(name, shares, direct_side):
    objective, rows = objective_for(name, GENOMICS).eval(), [3, 1, 0, 5]
    cases = cases_of([3, 1, 5, 2], [12])
    images = torch.stack([direct_agata(objective.encoder, bags[0].features) for bags in cases])
    temperature, expected = objective.log_temperature.exp(), 0
    for share, (side, head) in zip(shares, objective.sides, strict=True):
        genomics = torch.stack([direct_head(head, direct_side(side, row)) for row in rows])
        expected += share * direct_nce(images, genomics, temperature)
        expected += share * direct_nce(genomics, images, temperature)
    same_with_gradients(objective, objective(torch.tensor(rows), cases), expected)


def test_patients_without_biomarkers_differ_by_their_metadata(monkeypatch):
    monkeypatch.setattr(embed, "mutant_proteins", made_up(1, 8, [[]] * 5 + [[0]]))
    side = objective_for("marble-plm", GENOMICS).sides[0][0]
    embeddings = side(torch.arange(5))
    close(embeddings[1], embeddings[4])
    assert len(embeddings.round(decimals=3).unique(dim=0)) == 4


def test_knowledge_is_fingerprinted_and_not_saved(monkeypatch):
    objective = objective_for("marble", GENOMICS)
    assert objective.notes == ["made up"]
    assert not any(key.endswith(("vectors", "metadata")) for key in objective.state_dict())
    assert objective_for("marble", GENOMICS).fingerprint == objective.fingerprint
    monkeypatch.setattr(embed, "biomarker_texts", made_up(4, 16, MEMBERS, seed=1))
    assert objective_for("marble", GENOMICS).fingerprint != objective.fingerprint


@pytest.mark.parametrize("name", MARBLES)
def test_marble_learns_to_match_slides_with_patients(name):
    losses = train(objective_for(name, GENOMICS), cases_of([3] * 6, [12]), steps=20, rate=1e-3)
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("name", [*MARBLES, "elf-scratch"])
def test_objectives_run_under_autocast(name):
    objective, rows, cases = (
        objective_for(name, GENOMICS),
        torch.arange(3),
        cases_of([3, 9, 4], [12]),
    )
    halved = [[Bag(bags[0].features.half())] for bags in cases]
    torch.manual_seed(1)
    expected = objective.eval()(rows, cases)
    torch.manual_seed(1)
    with torch.autocast("cpu", torch.bfloat16):
        loss = objective(rows, halved)
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=0.03)


def test_other_processes_supply_negatives(monkeypatch):
    queries, keys = torch.randn(2, 6, 5)
    halves = []
    for start in (0, 3):
        monkeypatch.setattr(layers, "gather", lambda _, s=start: (functional.normalize(keys), s))
        halves.append(layers.info_nce(queries[start : start + 3], keys[start : start + 3], 0.2))
    close(sum(halves) / 2, direct_nce(queries, keys, 0.2))


@pytest.mark.parametrize("tiles", [1, 2, 3, 5, 39, 70, 500])
def test_views_overlap_and_fit_in_the_bag(tiles):
    bags, pairs = [Bag(torch.zeros(tiles, width)) for width in (1, 2, 3)], set()
    for _ in range(60):
        one, other = draw_views(bags, 100)
        pairs.add((one.features.shape[1], other.features.shape[1]))
        assert torch.equal(one.tiles, other.tiles)
        first, second = (set(one.tiles[inside].tolist()) for inside in membership([one]).T)
        assert len(first | second) == len(one.tiles) <= tiles
        assert 1 <= len(first) == len(second) <= 100
        if tiles == 500:
            assert len(first) == 100
            assert 40 <= len(first & second) <= 90
        elif 1 < tiles < 40:
            assert len(first & second) == tiles // 3
    assert pairs == {(a, b) for a in (1, 2, 3) for b in (1, 2, 3) if a != b}


def test_inputs_on_different_grids_get_their_own_views():
    for views in draw_views([Bag(torch.zeros(3, 1)), Bag(torch.zeros(30, 2))], 100):
        assert len(views.features) - 1 <= len(views.tiles) <= len(views.features)


@pytest.mark.parametrize(("widths", "labelled"), [([20], False), ([20, 768, 30], True)])
@pytest.mark.parametrize("recompute", [False, True])
def test_elf_loss_follows_its_definition(monkeypatch, widths, labelled, recompute):
    if recompute:
        monkeypatch.setattr(elf_pretraining, "CPU_CHUNK_TILES", 8)
        monkeypatch.setattr(elf_pretraining, "KEPT_CHUNKS", 0)
    columns = {"cancer": ["no", "yes", None, "no"], "organ": list("bcab")} if labelled else {}
    objective = objective_for("elf-scratch", PretrainingData(widths, [], columns), view_tiles=6)
    objective.predictor[3].p = 0
    base, momentum = objective.encoder, objective.momentum_encoder
    for parameter in base.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    rows, cases = torch.tensor([1, 2, 3, 0]), cases_of([1, 12, 5, 3], widths)
    torch.manual_seed(1)
    got = objective(rows, cases)
    torch.manual_seed(1)
    drawn = [draw_views(bags, 6) for bags in cases]

    pooled, queries, keys = {}, {}, {}
    for at in np.ndindex(len(drawn[0]), 2):
        bags = [case[at[0]].features[both_views(case[at[0]])[at[1]]] for case in drawn]
        pooled[at] = torch.stack([direct_elf(base, bag) for bag in bags])
        queries[at] = objective.predictor_norm(objective.predictor(pooled[at]))
        keys[at] = torch.stack([direct_elf(momentum, bag) for bag in bags])

    def pair(a, b):
        return 0.4 * (direct_nce(queries[a], keys[b], 0.2) + direct_nce(queries[b], keys[a], 0.2))

    expected = pair((0, 0), (0, 1))
    if labelled:
        across_models = pair((0, 0), (1, 0)) + pair((0, 1), (1, 1))
        expected = (1.5 * (expected + pair((1, 0), (1, 1))) + 0.5 * across_models) / 4
        supervised = sum(
            functional.cross_entropy(objective.heads[name](view), torch.tensor(labels))
            for name, labels in {"cancer": [1, -100, 0, 0], "organ": [2, 0, 1, 1]}.items()
            for view in pooled.values()
        )
        expected = (expected + supervised / 8) / 2
    same_with_gradients(objective, got, expected)


def test_elf_balances_the_labels_that_vary():
    data = PretrainingData([8], [], {"cancer": ["yes"] * 4, "organ": list("aaab")})
    objective = objective_for("elf-scratch", data)
    assert list(objective.heads) == ["organ"]
    assert objective.sampling_weights == [1 / 3, 1 / 3, 1 / 3, 1]
    assert objective_for("elf-scratch", PretrainingData([8], [])).sampling_weights is None


@pytest.mark.parametrize("steps", [3, 40])
def test_momentum_covers_the_same_ground_in_any_number_of_steps(steps):
    objective = objective_for("elf-scratch", PretrainingData([8], []))
    objective.encoder.norm.bias.data.fill_(1)
    for step in range(1, steps + 1):
        objective.after_step(0.01 * step / steps)
    # A hundredth of the paper's run is 210 steps of four updates.
    moved = objective.trained_encoder().norm.bias[0].item()
    assert moved == pytest.approx(1 - 0.999 ** (4 * 210), abs=1e-3)


def test_elf_schedule_scales_unless_it_was_chosen():
    objective = objective_for("elf-scratch", PretrainingData([8], []))
    paper, _ = Schedule.take_from(SPEC["elf-scratch"].pretrain.options)
    assert objective.adapt_schedule(paper, 53_699) == paper
    assert objective.adapt_schedule(paper, 250).epochs == 50
    assert objective.adapt_schedule(paper.model_copy(update={"epochs": 90}), 250).epochs == 90


def test_elf_learns_and_its_weights_load_as_elf(tmp_path):
    objective = objective_for("elf-scratch", PretrainingData([16, 16], []))
    cases = [[Bag(torch.randn(16) + 0.3 * torch.randn(5, 16))] * 2 for _ in range(6)]
    losses = train(objective, cases, steps=8, rate=1e-3)
    assert losses[-1] < losses[0] / 2
    objective.after_step(0.5)
    save_file(objective.trained_encoder().state_dict(), tmp_path / "elf.safetensors")
    loaded = build_model(SPEC["elf"], tmp_path / "elf.safetensors", [16, 16])
    close(loaded.state_dict(), objective.encoder.state_dict())
