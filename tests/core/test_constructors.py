import array
import enum
import itertools
import re

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.memory import fresh

import pyarray as pa
from pyarray._arrays.convert import warn_of_float64

pytestmark = pytest.mark.filterwarnings("ignore:This data is float64")
DTYPES = {str(d).split(".")[-1]: d for d in vars(mx).values() if isinstance(d, mx.Dtype)}


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (True, mx.bool_),
        (-(2**31), mx.int32),
        (2**31, mx.int64),
        (1.5, mx.float32),
        (float("inf"), mx.float32),
        (1 + 2j, mx.complex64),
        (np.float64(0.1), mx.float64),
        (np.uint64(2**64 - 1), mx.uint64),
        (np.bool_(True), mx.bool_),
        (enum.IntEnum("Color", "RED").RED, mx.int32),
    ],
)
def test_from_value_picks_a_dtype_that_holds_the_value(value, dtype):
    a = pa.from_value(value, name="a")
    assert (a.dtype, a.shape, a.item(), a.name) == (dtype, (), value, "a")


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([[1, 2], (3, 2**40)], mx.int64, [[1, 2], [3, 2**40]]),
        ([True, 2], mx.int32, [1, 2]),
        ([1, 2.5], mx.float32, [1, 2.5]),
        ([1, 2j], mx.complex64, [1, 2j]),
        ([range(2), range(2, 4)], mx.int32, [[0, 1], [2, 3]]),
        (range(5, -3, -4), mx.int32, [5, 1]),
        (range(2**31 - 1, 2**31 + 1), mx.int64, [2**31 - 1, 2**31]),
        ((i * i for i in range(3)), mx.int32, [0, 1, 4]),
        (array.array("h", [1, -2]), mx.int16, [1, -2]),
        (array.array("d", [0.1]), mx.float64, [0.1]),
        (b"\x00\xff", mx.uint8, [0, 255]),
        (np.array([0.1]), mx.float64, [0.1]),
        (np.arange(6, dtype=">i2")[::-2], mx.int16, [5, 3, 1]),
        (np.array([1j]), mx.complex64, [1j]),
        (np.array([1, 2], object), mx.int32, [1, 2]),
        ([np.zeros(2, np.uint8)] * 2, mx.uint8, [[0, 0], [0, 0]]),
        ([np.float16(1), 2], mx.float32, [1, 2]),
        (lambda: [mx.array([1], mx.bfloat16)] * 2, mx.bfloat16, [[1], [1]]),
        (lambda: [mx.array([1, 2]), [3, 4.5]], mx.float32, [[1, 2], [3, 4.5]]),
        ([], mx.float32, []),
        ([[], []], mx.float32, [[], []]),
        (b"", mx.uint8, []),
    ],
)
def test_from_values_reads_every_kind_of_source(values, dtype, expected):
    a = pa.from_values(fresh(values))
    assert (type(a), a.dtype, a.tolist()) == (pa.Array, dtype, expected)


def test_the_source_is_copied():
    source = np.zeros(4096, np.float32)
    a = pa.from_values(source)
    source[0] = 1
    assert a[0].item() == 0


@pytest.mark.parametrize("name", DTYPES)
def test_a_dtype_is_mlxs_numpys_or_a_name(name):
    spellings = [DTYPES[name], name, name.upper()]
    spellings += [] if name == "bfloat16" else [np.dtype(name), np.dtype(name).type]
    for spelling in spellings:
        a = pa.from_values([0, 1], dtype=spelling)
        assert (a.dtype, a.tolist()) == (DTYPES[name], [0, 1])
    assert pa.from_values([], (0, 3), name).shape == (0, 3)


def test_shapes():
    assert pa.from_values(range(6), (-1, 2)).tolist() == [[0, 1], [2, 3], [4, 5]]
    assert pa.from_values([[1], [2]], 2).tolist() == [1, 2]
    assert pa.from_values([7], ()).tolist() == 7


def cyclic():
    data = []
    data += [data, data]
    return data


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([1, 300], {"dtype": "uint8"}, "element [1] is 300, outside 0 to 255"),
        ([[0], [-1]], {"dtype": "uint64"}, "element [1][0] is -1"),
        ([2], {"dtype": "bool"}, "element [0] is 2"),
        ([2**63], {}, "element [0] is 9223372036854775808"),
        ([2.0**63], {"dtype": "int64"}, "outside"),
        (lambda: mx.array([300]), {"dtype": "int8"}, "element [0] is 300"),
        (np.array([2**63], np.uint64), {"dtype": "int64"}, "outside"),
        ([1, 1.7], {"dtype": "int32"}, "element [1] is 1.7, which is not a whole number"),
        ([float("nan")], {"dtype": "int32"}, "not a whole number"),
        ([1, float("inf")], {"dtype": "int32"}, "not a whole number"),
        ([1e39], {}, "element [0] is 1e+39, which would become infinite"),
        ([70000], {"dtype": "float16"}, "infinite"),
        ([3.4e38], {"dtype": "bfloat16"}, "infinite"),
        ([0.5, 10**5000], {}, "infinite"),
        ([1e39j], {}, "infinite"),
        ([1, 1j], {"dtype": "float32"}, "element [1] is 1j, which has an imaginary part"),
        ([[1, 2], [3]], {}, "element [0] is 2 long, but element [1] is 1 long"),
        ([[1], 2], {}, "element [1] is a single value"),
        ([np.zeros(1), np.zeros(2)], {}, "ragged"),
        ([1, 2, 3], {"shape": (2, 2)}, "shape (3,) do not fit shape (2, 2)"),
        ([1, 2, 3], {"shape": (2, -1)}, "shape (3,) do not fit shape (2, -1)"),
        ([1], {"shape": (-1, -1)}, "at most one -1"),
        (itertools.count(), {"shape": (2,)}, "do not fit"),
        (range(10**30), {}, "too long"),
        ([1, "2"], {}, "element [1] is '2', a str"),
        ("12", {}, "the value is '12', a str"),
        (np.array(["1"]), {}, "element [0] is"),
        ([None], {}, "element [0] is None"),
        ({1: 2}, {}, "a dict"),
        (np.ma.array([1], mask=[True]), {}, "masked"),
        (cyclic(), {}, "contains itself"),
        ([1], {"dtype": "float8"}, "no dtype 'float8'. Use one of: bool"),
        ([1], {"name": 3}, "A name is a str"),
    ],
)
def test_no_value_changes_silently(values, options, message):
    with pytest.raises(pa.PyArrayError, match=re.escape(message)) as caught:
        pa.from_values(fresh(values), **options)
    assert isinstance(caught.value, ValueError | TypeError)


def test_array_and_from_value_check_in_the_same_way():
    for make in (pa.Array, pa.from_value):
        with pytest.raises(ValueError, match="the value is 300"):
            make(300, mx.uint8)
    with pytest.raises(TypeError, match="use from_values"):
        pa.from_value([1])


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    st.lists(st.booleans() | st.integers() | st.floats(allow_nan=False), min_size=1, max_size=3),
    st.sampled_from(sorted(DTYPES)),
)
def test_a_value_is_kept_rounded_or_refused(values, name):
    try:
        stored = pa.from_values(values, dtype=name).tolist()
    except pa.PyArrayError as error:
        assert "element [" in str(error)
    else:
        exact = "int" in name or name == "bool"
        assert stored == (
            values if exact else pytest.approx([v + 0.0 for v in values], 2**-7, 1e-7)
        )


def test_float64_warns_only_on_a_gpu():
    warn_of_float64(mx.Device(mx.cpu))
    with pytest.warns(UserWarning, match="dtype=mx.float32") as caught:
        warn_of_float64(mx.Device(mx.gpu))
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "layout",
    [
        lambda a: a[::-1],
        lambda a: a[:, ::-2].T,
        lambda a: np.broadcast_to(a[0], (3, 4)),
        lambda a: a.astype(a.dtype.newbyteorder()),
        lambda a: np.rec.fromarrays([a, np.zeros(a.shape, "u1")])["f0"],
        lambda a: np.frombuffer(b"x" + a.tobytes(), a.dtype, offset=1),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "int64", "complex64"])
def test_numpy_data_reads_the_same_in_any_layout(layout, dtype):
    data = layout(np.arange(12).reshape(3, 4).astype(dtype))
    assert pa.from_values(data).tolist() == data.tolist()
    assert pa.map_batches(lambda batch: batch, data).tolist() == data.tolist()
