import pytest

from streamsrv.protocols import resumable
from streamsrv.protocols.errors import ProtocolError
from streamsrv.protocols.remotecommand import Stream


def test_frames_are_the_same_however_they_are_split():
    messages = [resumable.Started(), resumable.Gap(Stream.STDERR, 5), resumable.Result(3)]
    wire = resumable.GREETING + resumable.encode_data(Stream.STDOUT, b"hello")
    wire += b"".join(map(resumable.encode, messages))
    for size in range(1, len(wire)):
        decoder = resumable.Decoder(from_server=True)
        pieces = (wire[start : start + size] for start in range(0, len(wire), size))
        *data, started, gap, result = (e for piece in pieces for e in decoder.receive(piece))
        assert b"".join(piece.data for piece in data) == b"hello"
        assert [started, gap, result] == messages


@pytest.mark.parametrize(
    "wire",
    [
        b"\x04\0\0\0\x01",
        b"\x00\0\0\0\0",
        b"\x03\x7f\0\0\0",
        b"\x03\0\0\0\x02{}",
        b'\x03\0\0\0\x1c{"type":"Signal","number":0}',
        b'\x03\0\0\0\x1f{"type":"Resize","size":[-1,1]}',
    ],
)
def test_a_bad_frame_is_refused(wire):
    with pytest.raises(ProtocolError):
        list(resumable.Decoder(from_server=False).receive(wire))
