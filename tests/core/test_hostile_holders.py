import pytest
from support.memory import MIB, about, megabyte

import pyarray as pa

pytestmark = pytest.mark.interpreter

DEPTH = 100_000
called = []


def refuse(self, *args):
    called.append(True)
    raise AssertionError("pyarray ran a holder's own code.")


RAISING = dict.fromkeys(
    [
        "__getattr__",
        "__getattribute__",
        "__eq__",
        "__hash__",
        "__repr__",
        "__bool__",
        "__len__",
        "__iter__",
    ],
    refuse,
)
Meta = type("Meta", (type,), {k: refuse for k in ("__eq__", "__hash__", "__repr__", "__getattr__")})


def raising(base):
    def build(array):
        holder = Meta(
            "Raising", (base,), RAISING | {"items": refuse, "__class__": property(refuse)}
        )()
        object.__setattr__(holder, "array", array)
        return holder

    return build


def nested(wrap):
    def build(array):
        for _ in range(DEPTH):
            array = wrap(array)
        return array

    return build


def cyclic(array):
    holder = {"array": array}
    holder["self"] = [holder, (holder,)]
    return holder


HOLDERS = {
    "cyclic": cyclic,
    "deep lists": nested(lambda inner: [inner]),
    "deep dicts": nested(lambda inner: {"next": inner}),
    "raising object": raising(object),
    "raising dict": raising(dict),
    "raising list": raising(list),
}


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(build, id=name, marks=[pytest.mark.once] if name == "deep dicts" else [])
        for name, build in HOLDERS.items()
    ],
)
def test_every_verb_copes(build):
    called.clear()
    with pa.scope() as scope:
        holder = scope.keep(build(array := megabyte()))
    pa.track(holder, "holder")
    with pa.pinned(holder):
        pa.sweep()
        assert array.valid
        assert pa.live_arrays(limit=1)[0].pinned_by
        pa.log_arrays(holders=True)
        with pytest.raises(pa.PinError):
            pa.free(holder)
    assert not pa.compact(holder).freed
    assert any(path.partition("() -> ")[2].startswith("holder") for path in pa.why(array))
    assert len(array.name) < 1000 and len(pa.snapshot()._repr_html_()) < 100_000
    assert pa.sweep().released_bytes == about(MIB)
    with pytest.raises(pa.FreedArrayError, match="held by"):
        array + 1
    assert not called
