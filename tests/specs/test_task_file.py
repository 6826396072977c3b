"""Task files, as people write and save them."""

from pathlib import Path

import pytest

from slidebench import UserError
from slidebench.specs.task import TaskSpec
from slidebench.specs.yaml_file import read_yaml

TASK = """name: 007
table: labels.csv
columns: {slide: id}
slides: slides/
targets:
  - {column: no, kind: Binary, positive: yes}
"""


def task(text):
    Path("t.yaml").write_text(text)
    return read_yaml(Path("t.yaml")).parse(TaskSpec)


def test_task_values_stay_text():
    spec = task(TASK)
    assert (spec.name, spec.targets[0].column, spec.targets[0].positive) == ("007", "no", "yes")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_task_as_notepad_saves_it(encoding):
    Path("t.yaml").write_text(TASK.replace(" 007", "\xa0Zürich"), encoding, newline="\r\n")
    assert read_yaml(Path("t.yaml")).parse(TaskSpec).name == "Zürich"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TASK.replace("kind", "knid"), "line 6: unknown key 'knid'. Did you mean 'kind'"),
        (TASK + "slides: other/", "line 7: the key 'slides' is given twice"),
        (TASK + "split: {kind: fixed}", "line 7: .*needs the `column`"),
        (TASK + "split: {group: site}", "needs `site`"),
        (TASK + "mpp: fine", "line 7: mpp: .*not 'fine'"),
        (TASK + "split:\n\tfolds: 2", "line 8.*spaces"),
        (TASK + "a: &a [1]\nb: *a", "aliases"),
        (TASK + "a: " + "[" * 5000, "nested"),
        (TASK.replace("Binary", "bianry"), "line 6: .*no 'bianry'. Did you mean 'binary'"),
        (TASK + "split:\n  kind: k-fold", "line 8: .*Did you mean 'kfold'"),
        (TASK + "folds: 3", "line 7: .*may go under `split`"),
        (TASK + "features:\n  f:\n    path: a\n    trained: b", "line 10: .*mean 'trained_on'"),
        (TASK + "join:\n  file: a\n  colums: b", "line 9: .*mean 'columns'"),
        (TASK + "clinical:\n  survival:\n    tiem: a", "line 9: .*mean 'time'"),
        (TASK + "patterns:\n  slide:\n    mach: a", "line 9: .*mean 'match'"),
        (TASK.replace("labels.csv", "\n  join:\n    fiel: a"), "line 4: .*mean 'file'"),
        (
            TASK.replace("labels.csv", "\n  val:\n    join:\n      slid: a"),
            "line 5: .*mean 'slide'",
        ),
        (TASK + 'genomics: "C:\\my\\study"', "line 7: .*'single'"),
        ("just text", "key: value"),
    ],
)
def test_a_faulty_task_names_the_line(text, message):
    with pytest.raises(UserError, match=message):
        task(text)
