"""Connecting through a SOCKS5 proxy, such as `ssh -D` opens. See RFC 1928 and RFC 1929."""

from urllib.parse import SplitResult, unquote

from streamsrv.wire.transport.sockets import SocketLink

_NO_PASSWORD, _PASSWORD = b"\x00", b"\x02"
_ADDRESS_SIZES = {1: 4, 4: 16}  # by type; a name states its own


async def open_socks_tunnel(link: SocketLink, proxy: SplitResult, host: str, port: int) -> None:
    """Raises `OSError` if the proxy refuses. As with kubectl, the proxy resolves `host`."""
    methods = _NO_PASSWORD + _PASSWORD if proxy.username else _NO_PASSWORD
    await link.send_all(b"\x05" + _counted(methods))
    method = (await _receive(link, 2))[1:]
    if method == _PASSWORD:
        name, password = (unquote(text or "").encode() for text in (proxy.username, proxy.password))
        await link.send_all(b"\x01" + _counted(name) + _counted(password))
        if (await _receive(link, 2))[1]:
            raise OSError("it refused the password")
    elif method != _NO_PASSWORD:
        raise OSError("it wants another kind of authentication")
    await link.send_all(b"\x05\x01\x00\x03" + _counted(host.encode("idna")) + port.to_bytes(2))
    _, failure, _, address_type = await _receive(link, 4)
    if failure:
        raise OSError(f"it answered with the SOCKS error {failure}")
    size = _ADDRESS_SIZES.get(address_type) or (await _receive(link, 1))[0]
    await _receive(link, size + 2)  # the address and port that the proxy has bound


def _counted(data: bytes) -> bytes:
    if len(data) > 255:
        raise OSError("a name or password is too long for SOCKS")
    return bytes([len(data)]) + data


async def _receive(link: SocketLink, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (piece := await link.receive_some(size - len(data))):
            raise OSError("it closed the connection")
        data += piece
    return data
