"""Everything that crosses the agent's boundary has a type, and is checked against it."""

import dataclasses
import json
from typing import Any, get_args, get_type_hints

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tpustack.core import protocol
from tpustack.core.codec import DecodeError, decode, dumps
from tpustack.core.records import Desired, Limits

MESSAGES = sorted(
    {kind for operation in protocol.OPERATIONS.values() for kind in (operation.request, operation.reply)},
    key=lambda kind: kind.__name__,
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["jobs", "limits", "ttl"]), inner),
    max_leaves=5,
)


def types_within(kind):
    yield kind
    for inner in get_type_hints(kind).values() if dataclasses.is_dataclass(kind) else get_args(kind):
        yield from types_within(inner)


def test_every_operation_is_in_the_table():
    declared = {value.name for value in vars(protocol).values() if isinstance(value, protocol.Operation)}
    assert declared == protocol.OPERATIONS.keys()


@pytest.mark.parametrize("kind", MESSAGES)
def test_no_message_has_an_untyped_part(kind):
    assert not {Any, object, dict, list} & set(types_within(kind))


@pytest.mark.parametrize("kind", MESSAGES)
@settings(max_examples=5)
@given(data=st.data())
def test_a_message_arrives_as_it_was_sent(kind, data):
    message = data.draw(st.from_type(kind))
    assert dumps(decode(kind, json.loads(dumps(message)))) == dumps(message)


@given(JSON)
def test_json_of_any_shape_is_a_record_or_a_decode_error(data):
    try:
        desired = decode(Desired, data)
    except DecodeError:
        return
    assert isinstance(desired.limits, Limits)
    assert decode(Desired, json.loads(dumps(desired))) == desired


def test_a_field_of_a_later_release_is_ignored_and_a_wrong_type_is_named():
    assert decode(Desired, {"generation": 3.0, "colour": "blue"}) == Desired(3)
    with pytest.raises(DecodeError, match="limits: retries: expected int"):
        decode(Desired, {"limits": {"retries": True}})
