"""Bytes that kubectl and kube-apiserver 1.34 exchanged, after the 101, for

echo hello | kubectl exec -i sleeper -- sh -c 'cat; echo err >&2; exit 3'
"""

from collections import defaultdict

from fuzz.spdy_frames import encode, join_data
from streamsrv.protocols import channels, remotecommand, spdy, status, websocket
from streamsrv.protocols.remotecommand import Stdio
from .splits import decode, splits

V5 = remotecommand.WEBSOCKET_VERSIONS[remotecommand.V5]

SPDY_FROM_CLIENT = bytes.fromhex(
    "80030001000000290000000100000000000078f9e3c6a7c26260606004a7b392a2d4c45c6851c29a0a0a6800000000"
    "ffff800300010000001700000003000000000000c22e555c92929907000000ffff8003000100000019000000050000"
    "00000000c22ac5565c92925f5a02000000ffff800300010000001500000007000000000000c229975a5404000000ff"
    "ff000000030000000668656c6c6f0a0000000301000000"
)
SPDY_STATUS = (
    b'{"metadata":{},"status":"Failure","message":"command terminated with non-zero exit code: '
    rb'error executing command [sh -c cat; echo err \u003e\u00262; exit 3], exit code 3",'
    b'"reason":"NonZeroExitCode","details":{"causes":[{"reason":"ExitCode","message":"3"}]}}'
)
SPDY_FROM_SERVER = (
    bytes.fromhex(
        "80030002000000140000000178f9e3c6a7c26260606000000000ffff800300020000000c000000030261000000"
        "00ffff800300020000000c00000005026100000000ffff800300020000000c00000007026100000000ffff0000"
        "00050000000668656c6c6f0a00000007000000046572720a000000070100000000000005010000000000000100"
        "000101"
    )
    + SPDY_STATUS
    + bytes.fromhex(
        "80030003000000080000000300000005800300030000000800000001000000058003000700000008"
        "0000000700000000"
    )
)
WEBSOCKET_FROM_CLIENT = bytes.fromhex("828782a2ffb782ca9adbeecdf582821086d02fef868882703de3ba73d5")


def test_spdy_from_kubectl():
    kinds = [kind.name.lower() for kind in V5.streams(Stdio(stdin=True))]
    opening = [spdy.SynStream(1 + 2 * n, {"streamtype": kind}) for n, kind in enumerate(kinds)]
    for pieces in splits(SPDY_FROM_CLIENT):
        frames = join_data(decode(spdy.Decoder(), pieces))
        assert frames == [*opening, spdy.Data(3, b"hello\n", fin=True)]


def test_spdy_from_the_api_server():
    ending = [spdy.RstStream(3), spdy.RstStream(1), spdy.GoAway(7)]
    for pieces in splits(SPDY_FROM_SERVER):
        assert join_data(decode(spdy.Decoder(), pieces)) == [
            *map(spdy.SynReply, (1, 3, 5, 7)),
            spdy.Data(5, b"hello\n"),
            spdy.Data(7, b"err\n", fin=True),
            spdy.Data(5, b"", fin=True),
            spdy.Data(1, SPDY_STATUS),
            *ending,
        ]
    assert SPDY_FROM_SERVER.endswith(encode(spdy.Data(1, SPDY_STATUS), *ending))
    assert status.decode(SPDY_STATUS, V5) == status.Exited(3)


def test_websocket_from_kubectl():
    for pieces in splits(WEBSOCKET_FROM_CLIENT):
        *fragments, close = decode(websocket.Codec(client=False), pieces)
        decoder, received = channels.Decoder(V5.framing), defaultdict(bytes)
        *parts, end = filter(None, (decoder.receive(each.data, each.last) for each in fragments))
        for part in parts:
            received[part.channel] += part.data
        assert (received, end) == ({0: b"hello\n"}, channels.ChannelClosed(0))
        assert close == websocket.Close()
