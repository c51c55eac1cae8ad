"""Fuzz the control plane's parsers: python tests/fuzz/fuzz_control.py -max_total_time=30

Needs `pip install atheris`. Any exception but the parser's own refusal is a finding.
"""

import contextlib
import sys

import atheris

with atheris.instrument_imports(include=["ccl"]):
    from ccl.bootstrap.control import Contact, frames, handshake
    from ccl.errors import TransportError

KEY, PROCESS_ID = b"k" * 32, b"p" * 16


def feed_handshake(side, data, step):
    while data and side.wanted:
        count = min(step, side.wanted)
        side.feed(data[:count])
        data = data[count:]
    assert side.wanted or getattr(side, "purpose", None) is handshake.Purpose.STATUS, "no proof"


def fuzz_listener(data, step):
    opening = handshake.call(handshake.Purpose.CONTROL, PROCESS_ID)
    feed_handshake(handshake.ListenerHandshake(PROCESS_ID, KEY), opening[: step % 8] + data, step)


def fuzz_caller(data, step):
    caller = handshake.CallerHandshake(handshake.Purpose.LINK, PROCESS_ID, PROCESS_ID, KEY)
    answer = handshake.ListenerHandshake(PROCESS_ID, KEY).feed(caller.opening)
    feed_handshake(caller, answer[: step % 32] + data, step)


def fuzz_stream(data, step):
    stream = frames.Stream(b"session", 256)
    stream.wrap(bytes(100))
    for start in range(0, len(data), step):
        assert not any(frame.is_signed_by(KEY) for frame in stream.feed(data[start : start + step]))
        assert 0 <= stream.room_bytes <= 256
        stream.take_credit()


def fuzz_frames(data, step):
    reader = frames.FrameReader(b"session")
    while data:
        assert reader.wanted > 0
        count = min(step, reader.wanted)
        assert len(reader.feed(data[:count])) <= 1
        data = data[count:]


def fuzz_message(data, _):
    for value in frames.unpack_message(data).values():
        with contextlib.suppress(TransportError):
            Contact.unpack(value)


TARGETS = [fuzz_listener, fuzz_caller, fuzz_stream, fuzz_frames, fuzz_message]


def fuzz(data):
    if len(data) >= 2:
        with contextlib.suppress(handshake.ProtocolError):
            TARGETS[data[0] % len(TARGETS)](data[2:], data[1] + 1)


if __name__ == "__main__":
    atheris.Setup(sys.argv, fuzz)
    atheris.Fuzz()
