import json

import pytest

import slidebench
from made_up import feature_cohort, run
from slidebench.cache.store import Cache
from slidebench.evaluation.encoders import Resolver
from slidebench.results.request import Request
from slidebench.specs.option_text import Part, parse_encoder, parse_values, value_text


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("elf", [Part("elf")]),
        ("a[x=1, y=[1,2]]:b", [Part("a", {"x": 1, "y": [1, 2]}), Part("b")]),
        ("a[x=C:/m[1]+n/w]:b+c", [Part("a", {"x": "C:/m[1]+n/w"}), Part("b"), Part("c")]),
        ('a[x="p],q:r"]', [Part("a", {"x": "p],q:r"})]),
        ("a:b[x=1e+3]@10x+c", [Part("a"), Part("b@10x", {"x": 1000.0}), Part("c")]),
        ("r[x=1]/a.py[y=null]:s[2]/b.py", [Part("r[x=1]/a.py", {"y": None}), Part("s[2]/b.py")]),
    ],
)
def test_brackets_are_told_from_paths(text, parts):
    slide, tiles = parse_encoder(text)
    assert [slide, *tiles] == parts


def test_written_values_are_read_back():
    values = ["a", "1", "true", "a,b", "x]", 'q"', " ", 1e-5, None, [1, "a,"], {"k": [1, 2]}]
    assert parse_values(",".join(map(value_text, values))) == values


def test_brackets_override_set_for_one_encoder():
    texts = ["marble[dropout=0.3,pretrain.epochs=2,finetune.patience=1]:uni", "marble:uni"]
    own, other = Resolver(Cache(), options={"dropout": 0.2, "patience": 3}).encoders(texts)

    def values(encoder):
        spec = encoder.model.spec
        pretrain, protocol = spec.pretrain.options, encoder.protocol.options
        return (
            spec.options["dropout"],
            pretrain["epochs"],
            pretrain["patience"],
            protocol["patience"],
        )

    assert (values(own), values(other)) == ((0.3, 2, 3, 1), (0.2, 50, 3, 3))


def test_an_ablation_is_one_command_and_each_row_can_be_made_again(cli):
    feature_cohort()
    plain, changed = run(["mean:f", "mean[c=0.001]:f"], options={"c": 10}).records
    assert (plain.encoder, plain.protocol) == ("mean:f", "linear[c=10]")
    assert (changed.encoder, changed.protocol) == ("mean[c=0.001]:f", "linear[c=0.001]")
    by_set = run(options={"c": 0.001}).records[0]
    assert changed.scores[0].value == by_set.scores[0].value != plain.scores[0].value
    again = cli("", *changed.command, "--json").json["scores"]
    assert again == json.loads(json.dumps([score.plain() for score in changed.scores]))


def test_the_recorded_command_hides_the_places_in_brackets():
    text = "/home/me/a.py[llm=/home/me/m:1,llm_url=https://me:pw@host/v1]:/home/me/b.py[x=1]@10x"
    asked = {"folder": ".", "task": "t", "data": None, "protocol": "p", "seed": 0, "exact": False}
    command = Request(encoder=text, weights={}, options={}, plugins=[], **asked).command()
    assert command[2] == 'a.py[llm="m:1",llm_url=url]:b.py@10x[x=1]'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("abmil[dropuot=0]:f", "Did you mean 'dropout'"),
        ("abmil[dropout=high]:f", "expected a value like 0.0"),
        ("abmil[dropout]:f", "KEY=VALUE"),
        ("abmil[dropout=0:f", "not closed"),
        ("abmil[dropout=0,dropout=1]:f", "twice"),
        ("mean:f[c=1]", "no such option"),
    ],
)
def test_bad_brackets_are_refused(text, message):
    feature_cohort(20)
    with pytest.raises(slidebench.UserError, match=message):
        run(text)
