"""`streamsrv certs`"""

from datetime import timedelta
from pathlib import Path

import click

from streamsrv.common.errors import ConfigError, describe
from streamsrv.common.values import default_state_dir
from .params import DURATION, FOLDER


@click.command(
    "certs",
    epilog="""\b
Examples:
  streamsrv certs alice --group ops --out ./alice
  streamsrv serve --allow-group ops
  kubectl --kubeconfig ./alice/alice.kubeconfig get pods""",
)
@click.argument("user")
@click.option("--group", "groups", multiple=True, help="A group of the user. May be repeated.")
@click.option("--out", type=FOLDER, default=".", help="Where to write. Default: this folder.")
@click.option("--valid-for", type=DURATION, default="8760h", show_default=True)
@click.option("--server", metavar="URL", help="The server's URL. Default: where it last listened.")
@click.option("--state-dir", type=FOLDER, default=default_state_dir, envvar="STREAMSRV_STATE_DIR")
def command(
    user: str,
    groups: tuple[str, ...],
    out: Path,
    valid_for: float,
    server: str | None,
    state_dir: Path,
) -> None:
    """Issue a client certificate and a kubeconfig for USER.

    Writes USER.crt, USER.key and USER.kubeconfig. The server authorizes the user only if its
    --allow-user names the user, or its --allow-group names one of the user's groups.
    """
    from urllib.parse import quote

    from streamsrv.certs import kubeconfig
    from streamsrv.certs.authority import Authority
    from streamsrv.certs.contexts import CertificateError
    from streamsrv.certs.files import write_atomically
    from streamsrv.common.documents import load_documents
    from streamsrv.server.service.tls import OWN_NAME

    if not (state_dir / "kubeconfig").exists():
        raise ConfigError(f"no server has run with the state folder {state_dir}; start one first")
    if not valid_for:
        raise ConfigError("--valid-for must be more than 0")
    if server and not server.startswith("https://"):
        raise ConfigError(f"--server {server!r} is not of the form https://HOST:PORT")
    paths = [out / f"{quote(user, safe=':@')}.{suffix}" for suffix in ("crt", "key", "kubeconfig")]
    if taken := [path for path in paths if path.exists()]:
        raise ConfigError(f"{taken[0]} exists; remove it, or choose another --out")
    try:
        own = load_documents((state_dir / "kubeconfig").read_bytes())[0]
        cluster = own["clusters"][0]["cluster"]
        lifetime = timedelta(seconds=valid_for)
        certificate, key = Authority(state_dir).issue_client(user, groups, lifetime)
        ca = (state_dir / "ca.crt").read_bytes()
        url, server_name = cluster["server"], cluster.get("tls-server-name")
        if server:
            url, server_name = server, OWN_NAME  # the server's certificate may not name that host
        config = kubeconfig.render(url, ca, user, certificate, key, server_name)
        out.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path, content in zip(paths, (certificate, key, config), strict=True):
            write_atomically(path, content)
            click.echo(path)
    except (CertificateError, OSError) as error:
        raise ConfigError(describe(error)) from None
