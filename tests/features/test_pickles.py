import codecs
import io
import os
import pickle
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from slidebench import UserError
from slidebench.features.pickles import read_pickle

TABLE = np.arange(24, dtype="float32").reshape(2, 3, 4)
ARRAYS = {
    "plain": TABLE,
    "fortran": np.asfortranarray(TABLE),
    "transposed": TABLE.transpose(1, 0, 2),
    "big-endian": TABLE.astype(">f2"),
    "empty": np.zeros((0, 3)),
    "texts": np.array(["a", "é"]),
    "bytes": np.array([b"a", b"bc"]),
    "objects": np.array(["a", None], object),
}
PLAIN = [np.str_("a"), np.str_(""), np.int64(3), np.float32(0.5), (1, b"x"), OrderedDict(a=1)]


def read(content):
    return read_pickle(io.BytesIO(content), Path("a.pkl"))


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_content_is_read_as_pickle_reads_it(protocol):
    content = pickle.dumps([ARRAYS, PLAIN], protocol)
    (arrays, plain), (expected, _) = read(content), pickle.loads(content)
    assert plain == PLAIN
    assert (pickle.loads(pickle.dumps(arrays["plain"])) == TABLE).all()
    for name, array in expected.items():
        assert (arrays[name].dtype, arrays[name].shape) == (array.dtype, array.shape)
        assert arrays[name].tolist() == array.tolist()


def test_the_names_of_numpy_1_are_read():
    content = pickle.dumps([TABLE, np.float32(2)], 3).replace(b"numpy._core", b"numpy.core")
    assert b"numpy.core.multiarray" in content
    table, scalar = read(content)
    assert (table == TABLE).all() and scalar == 2


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (Calls(os.mkdir, ("made",)), "mkdir"),
        (np.array([Calls(os.mkdir, ("made",))]), "mkdir"),
        (Calls(codecs.encode, ("a", "rot13")), "_codecs.encode"),
        (pd.DataFrame({"a": [1]}), "DataFrame"),
        (np.zeros(1, [("a", "O")]), "numpy.dtype 'V8'"),
    ],
)
def test_anything_else_is_refused_by_name(content, named):
    with pytest.raises(UserError, match=f"{named}.*could run code"):
        read(pickle.dumps({"embeddings": content}))
    assert not Path("made").exists()


def test_an_array_whose_content_does_not_fit_is_refused():
    build, arguments, _ = TABLE.__reduce__()
    objects = np.dtype("O")
    faulty = [
        Calls(np.ndarray, ((1,), objects, bytes(8))),
        Calls(build, arguments, (1, (1,), objects, False, b"\0")),
        Calls(build, arguments, (1, (99,), objects, False, ["a"])),
        Calls(TABLE.__reduce_ex__(5)[0], (bytes(8), objects, (1,), "C")),
    ]
    for content in [*map(pickle.dumps, faulty), pickle.dumps(TABLE)[:-20], b"", b"a,b\n"]:
        with pytest.raises(UserError, match="damaged"):
            read(content)


def test_an_array_is_filled_once_and_a_damaged_text_is_named_so():
    array = np.zeros(2)
    state = pickle.dumps(array.__reduce__()[2], 3).removeprefix(b"\x80\x03")[:-1]
    twice = pickle.dumps(array, 3)[:-1] + state + pickle.BUILD + pickle.STOP
    text = pickle.dumps(np.str_("x")).replace(b"x\0\0\0", b"x\0\0\x7f")
    for content in (twice, text):
        with pytest.raises(UserError, match="damaged"):
            read(content)
