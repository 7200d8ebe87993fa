"""Real nginx and HAProxy in front of a server. Each presents the user's certificate to it."""

import base64
import os
import socket
import subprocess
from contextlib import contextmanager

import yaml

from streamsrv.certs.authority import Authority
from tests.support.tools import TOOLS, need
from tests.support.waiting import wait_until

UNPACKED = TOOLS / "proxies"

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
  access_log off; client_body_temp_path .; proxy_temp_path .;
  fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  map $http_upgrade $connection_upgrade {{ default upgrade; "" close; }}
  server {{
    listen 127.0.0.1:{port} ssl http2;
    ssl_certificate server.crt; ssl_certificate_key server.key;
    location / {{
      proxy_pass https://{upstream};
      proxy_ssl_certificate client.pem; proxy_ssl_certificate_key client.pem;
      proxy_ssl_protocols TLSv1.2 TLSv1.3;
      proxy_http_version 1.1;
      proxy_set_header Host $http_host;
      proxy_set_header Upgrade $http_upgrade;
      proxy_set_header Connection $connection_upgrade;
      proxy_read_timeout 4h;
      proxy_buffering off;
    }}
  }}
}}
"""
HAPROXY = """
global
  maxconn 2000
defaults
  mode http
  timeout connect 10s
  timeout client 4h
  timeout server 4h
  timeout tunnel 4h
listen streams
  bind 127.0.0.1:{port} ssl crt server.pem alpn h2,http/1.1
  server node {upstream} ssl verify none crt client.pem
"""
PROXIES = {"nginx": (NGINX, ["-e", "stderr", "-p", ".", "-c"]), "haproxy": (HAPROXY, ["-db", "-f"])}


@contextmanager
def proxy(name, kubeconfig, folder, *changes):
    """Yield a kubeconfig that leads through the proxy. A change is an old text and a new one."""
    program = need(name, UNPACKED / "usr/sbin" / name)
    config = yaml.safe_load(kubeconfig.read_text())
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    folder.mkdir()
    Authority(folder).ensure_server(["127.0.0.1"])
    parts = [base64.b64decode(user[f"client-{part}-data"]) for part in ("certificate", "key")]
    (folder / "client.pem").write_bytes(b"".join(parts))
    parts = [(folder / f"server.{part}").read_bytes() for part in ("crt", "key")]
    (folder / "server.pem").write_bytes(b"".join(parts))
    template, flags = PROXIES[name]
    for old, new in changes:
        assert old in template
        template = template.replace(old, new)
    libraries = ":".join(map(str, UNPACKED.glob("usr/lib/*-linux-gnu")))
    # While this socket is bound, no other test is given the port. The proxy binds it too.
    with socket.socket() as held, (folder / "log").open("w") as log:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        port, upstream = held.getsockname()[1], cluster["server"].removeprefix("https://")
        (folder / "config").write_text(template.format(port=port, upstream=upstream))
        env = os.environ | {"LD_LIBRARY_PATH": libraries}
        with subprocess.Popen([program, *flags, "config"], cwd=folder, env=env, stderr=log) as run:
            try:
                wait_until(lambda: run.poll() is not None or is_listening(port))
                assert run.poll() is None, (folder / "log").read_text()
                cluster.clear()
                cluster |= {
                    "server": f"https://127.0.0.1:{port}",
                    "certificate-authority": "ca.crt",
                }
                (folder / "kubeconfig").write_text(yaml.safe_dump(config))
                yield folder / "kubeconfig"
            finally:
                run.kill()


def is_listening(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0
