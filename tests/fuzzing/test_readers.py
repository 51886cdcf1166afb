import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzzing import targets

# Where, how many bytes go, and what comes in their place.
EDITS = st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 4), st.binary(max_size=4)), max_size=4)


@pytest.mark.parametrize("target", targets.OF_BYTES)
@settings(max_examples=200)
@given(data=st.data(), edits=EDITS)
def test_damaged_bytes_are_read_or_refused_with_a_cause(target, data, edits):
    content = bytearray(data.draw(st.sampled_from(targets.OF_BYTES[target])))
    for place, length, new in edits:
        content[place % len(content) : place % len(content) + length] = new
    target(bytes(content))


@pytest.mark.parametrize("target", targets.OF_CHOICES)
@settings(max_examples=150)
@given(choices=st.binary(min_size=10, max_size=40))
def test_odd_values_anywhere_are_read_judged_and_shown(target, choices):
    target(choices)
