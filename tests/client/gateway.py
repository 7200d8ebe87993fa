"""A reverse proxy to put between the client and a server, and socket helpers for async tests."""

import ssl
from contextlib import suppress
from functools import partial

import trio
import yaml

from streamsrv.common.tasks import STREAM_GONE
from tests.support.tools import STREAMSRV

SILENCE = object()


async def listen(nursery, handler):
    async def contained(stream):
        with suppress(*STREAM_GONE):
            await handler(stream)

    listeners = await nursery.start(partial(trio.serve_tcp, contained, 0, host="127.0.0.1"))
    return listeners[0].socket.getsockname()[1]


async def read_head(stream):
    head = b""
    while b"\r\n\r\n" not in head:
        if not (data := await stream.receive_some()):
            raise trio.BrokenResourceError
        head += data
    return head


async def splice(one, other):
    async def copy(source, sink):
        with suppress(*STREAM_GONE):
            async for data in source:
                await sink.send_all(data)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(copy, one, other)
        nursery.start_soon(copy, other, one)


class Gateway:
    """Terminates TLS, and forwards each request with the credentials of the server's owner.

    A test may replace `refuse`, which maps a request's head to an error status, to the bytes of an
    answer or to `SILENCE`, and `edit_answer`.
    """

    def __init__(self, server, folder):
        self.heads = []
        self.refuse = lambda head: None
        self.edit_answer = lambda head: head
        self._server = server
        self._folder = folder
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(server.state / "server.crt", server.state / "server.key")

    async def start(self, nursery):
        self.port = await listen(nursery, self._serve)
        return self

    @property
    def upgrades(self):
        return [head.split("Upgrade: ")[1].split()[0] for head in self.heads if "Upgrade: " in head]

    def kubeconfig(self, cluster=(), **user):
        ca = str(self._server.state / "ca.crt")
        fields = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": ca}
        config = {
            "clusters": [{"name": "c", "cluster": fields | dict(cluster)}],
            "users": [{"name": "u", "user": user}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        (path := self._folder / "gateway.kubeconfig").write_text(yaml.safe_dump(config))
        return path

    async def cli(self, *args):
        argv = [*STREAMSRV, f"--kubeconfig={self.kubeconfig()}", *map(str, args)]
        return await trio.run_process(argv, capture_stdout=True, capture_stderr=True, check=False)

    async def _serve(self, stream):
        client = trio.SSLStream(stream, self._tls, server_side=True, https_compatible=True)
        self.heads.append(head := (await read_head(client)).decode())
        if (status := self.refuse(head)) is SILENCE:
            await trio.sleep_forever()
        if isinstance(status, bytes):
            return await client.send_all(status)
        if status:
            return await client.send_all(b"HTTP/1.1 %d No\r\nContent-Length: 2\r\n\r\nno" % status)
        lines = [line for line in head.split("\r\n") if not line.startswith("Authorization")]
        async with await self._server.endpoint.connect() as link:
            await link.send_all("\r\n".join(lines).encode())
            await client.send_all(self.edit_answer(await read_head(link)))
            await splice(client, link)
