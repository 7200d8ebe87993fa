"""What the first start writes, what later ones keep, and certificates of one's own."""

import ssl
import stat
import subprocess
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509

from streamsrv import Settings
from streamsrv.certs import authority, issue
from streamsrv.certs.authority import Authority
from streamsrv.certs.contexts import CertificateError, client_context, server_context
from streamsrv.certs.files import write_atomically
from streamsrv.common import limits
from streamsrv.server.service import trust
from streamsrv.server.service.trust import OWNER
from tests.support.kubectl import Kubectl
from tests.support.tools import need
from tests.support.waiting import wait_until
from .wire import Exec, ask, connect, credentials

PEMS = [f"{stem}.{suffix}" for stem in ("ca", "server", "client") for suffix in ("crt", "key")]


def contents(folder):
    return {name: (folder / name).read_bytes() for name in PEMS}


def days_left(pem):
    return (x509.load_pem_x509_certificate(pem).not_valid_after_utc - datetime.now(UTC)).days


def openssl_certificate(folder, stem, subject, signer=None, extension=None):
    """An RSA certificate that our own code had no hand in."""
    argv = [need("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", subject]
    argv += ["-keyout", f"{stem}.key", "-out", f"{stem}.crt"]
    if signer:
        argv += ["-CA", f"{signer}.crt", "-CAkey", f"{signer}.key"]
        argv += ["-addext", "basicConstraints=CA:FALSE"]
    argv += ["-addext", extension or f"keyUsage={'digitalSignature' if signer else 'keyCertSign'}"]
    subprocess.run(argv, cwd=folder, check=True, capture_output=True)


def test_the_first_start_writes_private_keys_and_the_kubeconfig_last(start, tmp_path):
    server = start(umask=0)
    assert len(server.children) == 1
    assert server.request("/healthz").status == 200

    def mode(name):
        return stat.S_IMODE((server.state / name).stat().st_mode)

    assert mode(".") == 0o700
    assert {mode(name) for name in ("ca.key", "server.key", "client.key", "kubeconfig")} == {0o600}
    written = [(server.state / name).stat().st_mtime_ns for name in [*PEMS, "kubeconfig"]]
    assert written[-1] == max(written)
    assert not list(server.state.glob(".*"))
    assert "PRIVATE KEY" not in server.log
    elsewhere = server.kubeconfig.rename(tmp_path / "moved")
    assert Kubectl(elsewhere).sh("echo in") == "in\n"


def test_a_later_start_reuses_the_certificates(start):
    first = start()
    made, kubeconfig = contents(first.state), first.kubeconfig.read_bytes()
    first.stop()
    second = start(f"--listen=127.0.0.1:{first.port}", folder=first.state.parent)
    assert (contents(second.state), second.kubeconfig.read_bytes()) == (made, kubeconfig)


def test_what_is_near_expiry_is_renewed_and_old_clients_still_get_in(start, tmp_path, monkeypatch):
    for lifetime in ("CA_LIFETIME", "LIFETIME"):
        monkeypatch.setattr(authority, lifetime, timedelta(days=29))
    (state := tmp_path / "state").mkdir()
    old = Authority(state)
    old.ensure_client(OWNER)
    old.ensure_server(["localhost", "127.0.0.1", "::1", "streamsrv.internal"])
    (kept := tmp_path / "kept").mkdir()
    for name, content in contents(state).items():
        (kept / name).write_bytes(content)

    server = start("--tls-san=node.example", folder=tmp_path)
    assert all(days_left(pem) > 360 for name, pem in contents(state).items() if ".crt" in name)
    tls = credentials(server, folder=kept, ca=kept / "ca.crt")
    assert ask(server, "h2", "/healthz", tls=tls)[0] == 200
    connect(server, name="node.example").close()


def test_a_running_server_renews_too(clocked):
    server = clocked()
    kubeconfig = server.kubeconfig.read_bytes()
    (server.state / "client.crt").unlink()
    server.advance(limits.RENEWAL_INTERVAL)
    wait_until(lambda: server.kubeconfig.read_bytes() != kubeconfig)
    assert server.request("/healthz").status == 200


def set_clock_ahead(patch):
    class Later(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(days=400)

    for module in authority, issue:
        patch.setattr(module, "datetime", Later)
    patch.setattr(trust, "_clock_offset", lambda: -1)


@pytest.mark.parametrize("restarts", [False, True])
def test_certificates_from_a_clock_that_was_ahead_are_reissued(clocked, start, tmp_path, restarts):
    def gets_in():
        with suppress(ssl.SSLError):
            return server.request("/healthz").status == 200

    with pytest.MonkeyPatch.context() as patch:
        set_clock_ahead(patch)
        if restarts:
            (tmp_path / "state").mkdir()
            trust.Trust(Settings(state_dir=tmp_path / "state"))
        else:
            server = clocked()
    if restarts:
        server = start(folder=tmp_path)
    else:
        assert not gets_in()
        server.advance(trust.CLOCK_POLL_INTERVAL)
    wait_until(gets_in)
    for name in "ca", "server", "client":
        expiry = x509.load_pem_x509_certificate(contents(server.state)[f"{name}.crt"])
        series = f'streamsrv_certificate_expiry_timestamp_seconds{{certificate="{name}"}}'
        assert server.metric(series) == expiry.not_valid_after_utc.timestamp()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "ca.key").unlink(), "ca.key is missing"),
        (lambda folder: (folder / "ca.crt").write_text("junk"), "ca.crt is damaged"),
    ],
)
def test_a_damaged_ca_is_never_replaced_unasked(tmp_path, damage, cause):
    Authority(tmp_path)
    damage(tmp_path)
    left = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(CertificateError, match=cause):
        Authority(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == left


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path):
    write_atomically(path := tmp_path / "key", b"old")
    with pytest.raises(TypeError):
        write_atomically(path, "not bytes")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_own_certificates_are_used_and_reload_under_a_session(start, tmp_path):
    for ca in ("one", "two"):
        openssl_certificate(tmp_path, ca, f"/CN={ca}")
        openssl_certificate(tmp_path, f"{ca}-node", "/CN=node", ca, "subjectAltName=IP:127.0.0.1")
        openssl_certificate(tmp_path, f"{ca}-user", "/O=ops/CN=carol", ca)
    openssl_certificate(tmp_path, "namesake", f"/CN={OWNER}", "one")

    def install(ca):
        for name, source in [("tls.crt", "-node.crt"), ("tls.key", "-node.key"), ("cas", ".crt")]:
            pem = (tmp_path / f"{ca}{source}").read_text()
            (tmp_path / name).write_text(pem, "utf-8-sig", newline="\r\n")  # as Notepad saves it

    def tls(stem, ca):
        return credentials(server, stem, tmp_path, ca=tmp_path / f"{ca}.crt")

    def status(stem, ca):
        return ask(server, "http/1.1", "/healthz", tls=tls(stem, ca))[0]

    install("one")
    flags = ["--tls-cert=tls.crt", "--tls-key=tls.key", "--client-ca=cas", "--allow-group=ops"]
    server = start(*flags, cwd=tmp_path)
    assert (status("one-user", "one"), status("namesake", "one")) == (200, 403)
    for flavour in ("websocket", "spdy"):
        assert Kubectl(server.kubeconfig, flavour).sh("echo in") == "in\n"

    with Exec(server, "cat", tls=tls("one-user", "one")) as session:
        (tmp_path / "tls.crt").write_text("half written")
        assert (status("one-user", "one"), status("one-user", "one")) == (200, 200)
        server.wait_for_log("keeping the old certificates")
        assert server.log.count("keeping the old certificates") == 1
        install("two")
        assert status("two-user", "two") == 200
        with pytest.raises((ssl.SSLError, ConnectionError)):
            status("one-user", "two")
        session.echoes(b"still here")
        assert session.finish()["status"] == "Success"


def test_tls_before_1_2_is_refused(server):
    argv = [need("openssl"), "s_client", "-connect", f"127.0.0.1:{server.port}"]
    argv += ["-cipher", "DEFAULT@SECLEVEL=0"]
    old, new = (
        subprocess.run([*argv, version], input=b"", capture_output=True, timeout=30)
        for version in ("-tls1_1", "-tls1_2")
    )
    assert b"alert protocol version" in old.stderr
    assert new.returncode == 0


def test_no_build_of_python_lowers_the_floor(server):
    """Debian's leaves old versions, and key exchange without forward secrecy, to OpenSSL."""
    folder = server.state
    context = server_context(folder / "server.crt", folder / "server.key", [])
    assert {cipher["kea"] for cipher in context.get_ciphers()} == {"kx-any", "kx-ecdhe"}
    assert client_context().minimum_version >= ssl.TLSVersion.TLSv1_2
