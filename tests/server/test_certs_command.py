import stat
from datetime import UTC, datetime

import pytest
import yaml
from click.testing import CliRunner
from cryptography import x509

from streamsrv.cli import main
from tests.support.kubectl import Kubectl
from .wire import connect


@pytest.fixture
def certs(server, tmp_path):
    def run(*args):
        flags = [f"--state-dir={server.state}", f"--out={tmp_path}/out"]
        return CliRunner().invoke(main, ["certs", *flags, *args], catch_exceptions=False)

    return run


def test_an_issued_kubeconfig_works_with_kubectl(certs, tmp_path, audit):
    done = certs("Zoë", "--group=ops", "--group=a, b", "--valid-for=49h")
    certificate, key, kubeconfig = (tmp_path / line for line in done.output.splitlines())
    assert {stat.S_IMODE(path.stat().st_mode) for path in (key, kubeconfig)} == {0o600}
    expiry = x509.load_pem_x509_certificate(certificate.read_bytes()).not_valid_after_utc
    assert (expiry - datetime.now(UTC)).days == 2
    assert Kubectl(kubeconfig).sh("echo in") == "in\n"
    assert (audit(1)[0]["user"], audit(1)[0]["groups"]) == ("Zoë", ["ops", "a, b"])


def test_a_certificate_alone_lets_nobody_in(certs, tmp_path):
    certs("bob")
    done = Kubectl(tmp_path / "out/bob.kubeconfig").run("get", "--raw=/api/v1/pods")
    assert b'User "bob" cannot list' in done.stderr


def test_the_server_may_go_by_a_name_that_its_certificate_lacks(server, certs, tmp_path):
    certs("alice", f"--server=https://node.invalid:{server.port}")
    (entry,) = yaml.safe_load((tmp_path / "out/alice.kubeconfig").read_bytes())["clusters"]
    assert entry["cluster"]["server"] == f"https://node.invalid:{server.port}"
    connect(server, name=entry["cluster"]["tls-server-name"]).close()


@pytest.mark.parametrize("user", [".", "..", "../up", "system:node:a"])
def test_any_name_stays_inside_the_folder(certs, tmp_path, user):
    assert certs(user).exit_code == 0
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert len(list((tmp_path / "out").iterdir())) == 3


def test_nothing_is_overwritten(certs, tmp_path):
    certs("bob")
    key = (tmp_path / "out/bob.key").read_bytes()
    assert "bob.crt exists" in certs("bob").output
    assert (tmp_path / "out/bob.key").read_bytes() == key


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([""], "cannot issue a certificate for ''"),
        (["x" * 65], "cannot issue a certificate"),
        (["bob", "--valid-for=0"], "--valid-for must be more than 0"),
        (["bob", "--valid-for=99999999h"], "cannot issue a certificate"),
        (["bob", "--server=node:10350"], "https://HOST:PORT"),
        (["bob", "--state-dir=/nonexistent"], "start one first"),
    ],
)
def test_bad_input_names_its_cause(certs, tmp_path, args, cause):
    done = certs(*args)
    assert done.exit_code == 1
    assert cause in done.output
    assert not list(tmp_path.iterdir())
