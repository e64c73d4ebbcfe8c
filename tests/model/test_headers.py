"""Each C++ file includes the standard headers that it uses.

Which headers bring in which others differs between C++ libraries, so compiling proves it for one.
"""

import re

import pytest
from support.processes import ROOT

DECLARES = {
    "algorithm": """all_of any_of clamp copy copy_if copy_n count count_if equal find find_if max
        max_element min minmax none_of remove_if reverse sort stable_sort""",
    "array": "array",
    "atomic": "atomic",
    "bit": "bit_cast bit_ceil bit_width has_single_bit rotl",
    "chrono": "chrono",
    "cmath": "ceil sqrt HUGE_VAL",
    "cstddef": "size_t",
    "cstdint": "int32_t int64_t intptr_t uint32_t uint64_t uintptr_t",
    "cstdlib": "abs atoi free getenv",
    "cstring": "memset strerror",
    "deque": "deque",
    "exception": "current_exception exception exception_ptr rethrow_exception",
    "functional": "function greater_equal multiplies",
    "future": "future",
    "initializer_list": "initializer_list",
    "iterator": "back_inserter end next prev ssize",
    "limits": "numeric_limits",
    "list": "list",
    "map": "map",
    "memory": "enable_shared_from_this make_shared make_unique shared_ptr unique_ptr weak_ptr",
    "mutex": "lock_guard mutex unique_lock",
    "new": "bad_alloc",
    "numeric": "accumulate iota reduce",
    "optional": "nullopt optional",
    "queue": "priority_queue",
    "set": "set",
    "span": "span",
    "sstream": "istringstream ostringstream",
    "stdexcept": "invalid_argument runtime_error",
    "string": "string",
    "string_view": "string_view",
    "tuple": "apply get tuple",
    "type_traits": "is_same_v",
    "unordered_map": "unordered_map",
    "unordered_set": "unordered_set",
    "utility": "exchange move pair swap",
    "variant": "get_if",
    "vector": "erase_if vector",
}
HEADER_OF = {name: header for header, names in DECLARES.items() for name in names.split()}
MODEL = ROOT / "pyarray/_model"


def missing_headers(text):
    names = re.findall(r"\bstd::(?:ranges::)?(\w+)", text)
    names += re.findall(r"\b(size_t|u?int(?:\d+|ptr)_t|HUGE_VAL)\b", text)
    assert not set(names) - set(HEADER_OF), "Add these to DECLARES."
    return {HEADER_OF[name] for name in names} - set(re.findall(r"#include <(\w+)>", text))


def test_a_missing_header_is_noticed():
    assert missing_headers("#include <vector>\nstd::vector<std::bad_alloc> x;") == {"new"}


@pytest.mark.parametrize(
    "path", sorted([*MODEL.rglob("*.h"), *MODEL.rglob("*.cpp")]), ids=lambda path: path.name
)
def test_a_file_includes_what_it_uses(path):
    assert missing_headers(path.read_text()) == set()
