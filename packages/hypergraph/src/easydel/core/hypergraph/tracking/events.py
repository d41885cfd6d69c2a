"""TensorBoard's event file, for scalars alone: `Event` messages in protobuf's encoding, each framed as a TFRecord.

The libraries that write one import torch or TensorFlow where they find it, which costs a run seconds and memory.
"""

import functools
import struct
from collections.abc import Mapping

_LARGEST_FLOAT32 = 3.4e38
# CRC-32C of each byte. zlib's CRC has another polynomial.
_CRC = [functools.reduce(lambda crc, _: crc >> 1 ^ 0x82F63B78 * (crc & 1), range(8), byte) for byte in range(256)]


def first_record(moment: float) -> bytes:
    return _record(moment, _nested(3, b"brain.Event:2"))  # Event.file_version


def scalars_record(moment: float, line: Mapping[str, float]) -> bytes:
    """A line's figures at its `step`, less those that aren't finite in float32."""
    values = b"".join(
        _nested(1, _nested(1, name.encode()) + b"\x15" + struct.pack("<f", value))  # Value.tag and .simple_value
        for name, value in line.items()
        if name != "step" and abs(value) <= _LARGEST_FLOAT32
    )
    return _record(moment, b"\x10" + _varint(int(line["step"])) + _nested(5, values))  # Event.step and .summary


def _record(moment: float, fields: bytes) -> bytes:
    event = b"\x09" + struct.pack("<d", moment) + fields  # Event.wall_time
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _nested(field: int, body: bytes) -> bytes:
    return bytes([field << 3 | 2]) + _varint(len(body)) + body


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _checksum(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC[crc & 255 ^ byte] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
