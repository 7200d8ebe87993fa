"""A webhook's files, and its life as a process."""

import logging
import secrets
import socket
import ssl
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import trio
import yaml

from streamsrv.certs import kubeconfig
from streamsrv.certs.authority import Authority
from streamsrv.certs.contexts import CertificateError, server_context
from streamsrv.certs.files import write_atomically
from streamsrv.common import limits
from streamsrv.common.errors import ConfigError
from streamsrv.common.values import join_address, split_address
from streamsrv.server.identity.notes import FRESH, NoteStore
from streamsrv.server.service.resources import as_config_errors
from streamsrv.server.service.state import lock_state
from streamsrv.wire.transport.accept import accept_forever, listen_tcp
from streamsrv.wire.transport.budget import Budget
from . import admission
from .serving import ADMISSION_PATH, Webhook, WebhookTokens

logger = logging.getLogger(__name__)

_TOKEN_FILES = "admission.token", "node.token"
_HEADS_BUDGET = 16 * limits.MiB


async def run_webhook(listen: str, folder: Path, advertised: str | None) -> None:
    """Make what is missing in `folder`, and serve until cancelled."""
    host, port = split_address(listen)
    if host in ("0.0.0.0", "::") and not advertised:
        raise ConfigError(f"{listen} cannot be dialled; name an address that can in --advertise")
    with lock_state(folder), listen_tcp(host, port) as listener:
        host, port = split_address(advertised) if advertised else (host, listener.getsockname()[1])
        renew = partial(_renew, folder, [host])
        with as_config_errors(folder):
            is_new = not (folder / _TOKEN_FILES[0]).exists()
            for name in _TOKEN_FILES:
                if not (folder / name).exists():
                    write_atomically(folder / name, secrets.token_hex(32).encode())
            context, tokens = renew(), _read_tokens(folder)
            url = f"https://{join_address(host, port)}"
            _publish(folder, url, tokens)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_serve, listener, tokens, lambda: context, is_new)
            logger.info("serving on %s; apply %s", url, folder / "webhook.yaml")
            while True:
                await trio.sleep(limits.RENEWAL_INTERVAL)
                try:
                    context = await trio.to_thread.run_sync(renew, abandon_on_cancel=True)
                except (CertificateError, OSError) as error:
                    logger.error("cannot renew the certificate: %s", error)


async def run_replica(listen: str, folder: Path) -> None:
    """Serve as one of the chart's replicas, whose `folder` is a Secret."""
    with as_config_errors(folder):
        context, tokens = _load_context(folder), _read_tokens(folder)
    host, port = split_address(listen)
    if host == "0.0.0.0" and socket.has_dualstack_ipv6():
        host = "::"  # for a cluster whose pods have only IPv6 addresses
    await _serve(listen_tcp(host, port), tokens, lambda: context, is_new=False)


async def _serve(
    listener: socket.socket, tokens: WebhookTokens, tls: Callable[[], ssl.SSLContext], is_new: bool
) -> None:
    store = NoteStore()
    if not is_new:
        logger.info("an earlier run's notes are lost, so this one names nobody for %d s", FRESH)
        store.doubt(trio.current_time())
    webhook = Webhook(store, tokens, tls)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(webhook.keep_ticking)
        await accept_forever(listener, nursery, webhook.serve, Budget(_HEADS_BUDGET))


def _renew(folder: Path, hosts: Sequence[str]) -> ssl.SSLContext:
    Authority(folder).ensure_server(hosts)
    return _load_context(folder)


def _load_context(folder: Path) -> ssl.SSLContext:
    context = server_context(folder / "server.crt", folder / "server.key", ())
    context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["http/1.1"])
    return context


def _read_tokens(folder: Path) -> WebhookTokens:
    tokens = [(folder / name).read_text().strip() for name in _TOKEN_FILES]
    if not all(tokens):
        raise ConfigError(f"a .token file in {folder} is empty; remove it to get a new one")
    return WebhookTokens(*tokens)


def _publish(folder: Path, url: str, tokens: WebhookTokens) -> None:
    ca = (folder / "ca.crt").read_bytes()
    configuration = admission.configuration(url + ADMISSION_PATH + tokens.admission, ca)
    write_atomically(folder / "webhook.yaml", yaml.safe_dump(configuration).encode())
    for_nodes = kubeconfig.render_for_webhook([url], ca, tokens.node)
    write_atomically(folder / "identity.kubeconfig", for_nodes)
