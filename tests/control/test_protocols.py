import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ccl.bootstrap.control.frames import (
    FrameReader,
    FrameWriter,
    Kind,
    Letter,
    Stream,
    unpack_message,
)
from ccl.bootstrap.control.handshake import (
    ADMITTED,
    CallerHandshake,
    ListenerHandshake,
    ProtocolError,
    Purpose,
)

KEY, CALLER, LISTENER = b"k" * 32, b"c" * 16, b"l" * 16
LETTER = Letter(Kind.MESSAGE, b"t" * 16, 3, 4, b"body")


def shake(flipped=-1):
    """Run a handshake a byte at a time, with one bit of byte number `flipped` changed."""
    caller = CallerHandshake(Purpose.CONTROL, CALLER, LISTENER, KEY)
    listener = ListenerHandshake(LISTENER, KEY)
    data, position = caller.opening, 0
    for side in listener, caller, listener, caller:
        reply = b""
        for byte in data or ADMITTED:
            reply += side.feed(bytes([byte ^ 3 * (position == flipped)]))
            position += 1
        data = reply
    return caller, listener, position


def test_a_handshake_agrees_on_fresh_sessions():
    caller, listener, _ = shake()
    assert (caller.wanted, listener.wanted, listener.caller_id) == (0, 0, CALLER)
    assert caller.caller_session == listener.caller_session != listener.listener_session
    assert caller.caller_session != shake()[0].caller_session


def test_any_changed_byte_fails_a_handshake():
    for position in range(shake()[2]):
        with pytest.raises(ProtocolError):
            shake(position)


def test_a_frame_is_good_only_once_unchanged_and_on_its_own_connection():
    encoded = FrameWriter(b"session").encode(LETTER, KEY)
    first, replayed = FrameReader(b"session").feed(encoded * 2)
    assert first.letter == LETTER
    assert first.is_signed_by(KEY)
    assert not first.is_signed_by(b"another")
    assert not replayed.is_signed_by(KEY)
    assert not FrameReader(b"another").feed(encoded)[0].is_signed_by(KEY)
    for position in range(len(encoded)):
        changed = bytearray(encoded)
        changed[position] ^= 1
        try:
            frames = FrameReader(b"session").feed(changed)
        except ProtocolError:
            continue
        assert not any(frame.is_signed_by(KEY) for frame in frames)


@settings(deadline=None, max_examples=40, database=None)
@given(st.lists(st.integers(0, 600), max_size=5), st.integers(1, 90))
def test_a_stream_carries_frames_however_it_is_cut(sizes, step):
    letters = [LETTER._replace(body=os.urandom(size)) for size in sizes]
    writer, sender, receiver = FrameWriter(b"s"), Stream(b"r", 64), Stream(b"s", 64)
    rest, frames = b"".join(writer.encode(letter, KEY) for letter in letters), []
    while rest:
        assert sender.room_bytes
        piece, rest = rest[: sender.room_bytes], rest[sender.room_bytes :]
        wire = sender.wrap(piece)
        for start in range(0, len(wire), step):
            frames += receiver.feed(wire[start : start + step])
        sender.feed(receiver.take_credit())
    assert [frame.letter for frame in frames if frame.is_signed_by(KEY)] == letters


@pytest.mark.parametrize("record", [b"\x01\0\0\0\x41", b"\x02\0\0\0\x01", b"\x09\0\0\0\0"])
def test_a_stream_refuses_records_past_the_window_or_of_no_type(record):
    with pytest.raises(ProtocolError):
        Stream(b"s", 64).feed(record)


@pytest.mark.parametrize(
    "body",
    [b"", b"\x01", b"\x81\x90\x01", b"\x81\xa1\xff\x01", b"\xdf\xff\xff\xff\xff", b"\x91" * 9999],
    ids=["empty", "no map", "list as key", "bad text", "huge map", "deep"],
)
def test_a_malformed_message_is_a_protocol_error(body):
    with pytest.raises(ProtocolError):
        unpack_message(body)
