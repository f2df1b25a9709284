"""The parser of the frames on a service's socket, under seeded random input."""

import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oakum.service.remote.framing import (
    HEADER,
    LARGEST,
    MAGIC,
    PROTOCOL,
    BadFrame,
    Parser,
    WrongProtocol,
    encode,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

values = st.none() | st.booleans() | st.integers() | st.text(max_size=8) | st.lists(st.integers(), max_size=3)
messages = st.lists(
    st.fixed_dictionaries({"kind": st.text(max_size=8), "value": values}), min_size=1, max_size=4
)
steps = st.integers(1, 100)


def parse(data, step=1 << 30):
    """The messages, and the error that ended them."""
    parser, found = Parser(), []
    try:
        for start in range(0, len(data), step):
            parser.feed(data[start : start + step])
            found += iter(parser.next, None)
        parser.end()
    except BadFrame as error:
        return found, error
    return found, None


def joined(sent):
    return b"".join(encode(**message) for message in sent)


def whole_within(sent, length):
    return [message for count, message in enumerate(sent, 1) if len(joined(sent[:count])) <= length]


def framed(body):
    return HEADER.pack(MAGIC, PROTOCOL, len(body), zlib.crc32(body)) + body


@seeded
@given(messages, steps)
def test_messages_arrive_whole_however_the_bytes_are_cut(sent, step):
    assert parse(joined(sent), step) == (sent, None)


@seeded
@given(messages, steps, st.data())
def test_a_changed_byte_is_refused_and_the_frames_before_it_arrive(sent, step, draw):
    data = bytearray(joined(sent))
    at = draw.draw(st.integers(0, len(data) - 1))
    data[at] ^= draw.draw(st.integers(1, 255))
    found, error = parse(bytes(data), step)
    assert found == whole_within(sent, at)
    assert isinstance(error, BadFrame)


@seeded
@given(messages, steps, st.data())
def test_a_truncated_frame_is_never_taken_for_a_whole_one(sent, step, draw):
    length = draw.draw(st.integers(0, len(joined(sent))))
    found, error = parse(joined(sent)[:length], step)
    assert found == whole_within(sent, length)
    assert (error is None) == (len(joined(found)) == length)


@seeded
@given(messages, st.sampled_from([b"", MAGIC, encode("x")[:6]]), st.binary(min_size=1), steps)
def test_noise_after_good_frames_yields_nothing_more(sent, start, noise, step):
    found, error = parse(joined(sent) + start + noise, step)
    assert found == sent
    assert isinstance(error, BadFrame)


@seeded
@given(st.binary() | st.text('{}[]":,\\0123456789.eEtrufalsn ').map(str.encode))
def test_a_sound_header_does_not_vouch_for_its_body(body):
    found, error = parse(framed(body))
    assert (found, str(error)) == ([], "it sent a garbled frame")


@pytest.mark.parametrize(
    "body",
    [
        b"[" * 200_000,
        b'{"kind": "x", "n": ' + b"9" * 200_000 + b"}",
        b'{"kind": 1}',
        b'["kind"]',
        b"\x80\x04N.",
    ],
    ids=["deep", "long number", "numeric kind", "list", "pickle"],
)
def test_a_body_that_is_not_a_message_is_refused(body):
    assert str(parse(framed(body))[1]) == "it sent a garbled frame"


@seeded
@given(st.integers(LARGEST + 1, 2**32 - 1))
def test_an_oversized_frame_is_refused_at_its_header(length):
    parser = Parser()
    parser.feed(HEADER.pack(MAGIC, PROTOCOL, length, 0))
    with pytest.raises(BadFrame, match=f"{length} bytes, and the limit is {LARGEST}"):
        parser.next()


def test_the_largest_frame_that_can_be_sent_can_be_read():
    room = LARGEST + HEADER.size - len(encode(""))
    assert parse(encode("x" * room)) == ([{"kind": "x" * room}], None)
    with pytest.raises(ValueError, match="above the limit"):
        encode("x" * (room + 1))


def test_another_protocol_is_named():
    _, error = parse(HEADER.pack(MAGIC, PROTOCOL + 1, 2**32 - 1, 0))
    assert isinstance(error, WrongProtocol)
    assert f"protocol {PROTOCOL + 1}, and this process speaks {PROTOCOL}" in str(error)
