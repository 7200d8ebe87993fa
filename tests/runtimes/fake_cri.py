"""A CRI socket whose answers a test chooses, in front of containerd or of nothing."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc


class FakeCri(grpc.GenericRpcHandler):
    """`answer(method, request, context)` returns a message, or None to ask `upstream`."""

    def __init__(self, path, answer, upstream=None):
        self.endpoint = f"unix://{path}"
        self._answer = answer
        self._channel = upstream and grpc.insecure_channel(upstream)
        self._server = grpc.server(ThreadPoolExecutor(64), [self])
        self._server.add_insecure_port(self.endpoint)
        self._server.start()

    def service(self, details):
        def handle(request, context):
            message = self._answer(details.method.rpartition("/")[2], request, context)
            if message is not None:
                return message.SerializeToString()
            try:
                return self._channel.unary_unary(details.method)(request)
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

        return grpc.unary_unary_rpc_method_handler(handle)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()
        if self._channel:
            self._channel.close()


def hang(context):
    """Return when the caller has given up."""
    ended = threading.Event()
    if context.add_callback(ended.set):
        ended.wait()
