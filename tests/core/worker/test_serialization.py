"""The messages between Blender and the worker process."""

import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from progrip_core.errors import ProgripError
from progrip_core.worker import serialization


@given(
    st.lists(arrays.arrays(st.sampled_from(["f4", "f8", "i8", "u1", "?"]), arrays.array_shapes(min_dims=0, min_side=0)))
)
def test_message_with_any_arrays_round_trips(tmp_path_factory, sent):
    serialization.write_message(
        {"arrays": [array.T for array in sent], 3: ("é", None)}, path := tmp_path_factory.mktemp("message") / "a"
    )
    received = serialization.read_message(path)
    assert received[3] == ("é", None)
    assert [(a.dtype, a.shape, a.T.tobytes()) for a in received["arrays"]] == [
        (a.dtype, a.T.shape, a.tobytes()) for a in sent
    ]


def test_message_with_foreign_class_raises(tmp_path):
    (tmp_path / "a").write_text('{"version": 1, "value": {"class": "pathlib:Path", "fields": {}}}\n')
    with pytest.raises(ProgripError, match="not ProGRIP's data"):
        serialization.read_message(tmp_path / "a")


def test_message_without_references_is_freed(tmp_path):
    sent = np.zeros(3)
    serialization.write_message([sent], tmp_path / "message")
    (received,) = serialization.read_message(tmp_path / "message")
    references = [weakref.ref(sent), weakref.ref(received)]
    del sent, received
    assert [reference() is None for reference in references] == [True, True]
