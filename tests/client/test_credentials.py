"""Which namespace and credentials the client uses, and for how long."""

import json
import os
import shutil
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from streamsrv import Client, ConfigError, StreamError, sync
from streamsrv.certs.authority import Authority
from streamsrv.wire.apiclient import ApiClient
from streamsrv.wire.kubeconfig import loading

ECHO = ("sleeper", ["echo", "hi"])


@pytest.mark.parametrize(
    ("in_context", "variable", "is_in_pod", "expected"),
    [
        (None, None, True, "account"),
        (None, "variable", True, "variable"),
        ("default", "variable", True, "default"),
        (None, "variable", False, "default"),
    ],
)
def test_the_namespace_in_a_pod(tmp_path, monkeypatch, in_context, variable, is_in_pod, expected):
    (tmp_path / "token").touch()
    (tmp_path / "namespace").write_text("account\n")
    monkeypatch.setattr(loading, "SERVICE_ACCOUNT", tmp_path)
    service = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "1"}
    environment = {"HOME": str(tmp_path), "POD_NAMESPACE": variable or ""}
    monkeypatch.setattr(os, "environ", environment | (service if is_in_pod else {}))
    config = {
        "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1"}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "namespace": in_context}}],
        "current-context": "x",
    }
    (tmp_path / "config").write_text(json.dumps(config))
    assert loading.load_kubeconfig(tmp_path / "config").namespace == expected
    if not in_context:
        flags = loading.Overrides(server="https://127.0.0.1:1")
        assert loading.load_kubeconfig(overrides=flags).namespace == expected


def with_user(server, folder, **user):
    config = yaml.safe_load(server.kubeconfig.read_text())
    config["users"][0]["user"] = user
    (folder / "config").write_text(yaml.safe_dump(config))
    return folder / "config"


def own_pair(server):
    user = loading.load_kubeconfig(server.kubeconfig).user
    return [user.pem(name).decode() for name in ("client-certificate", "client-key")]


def test_a_plugin_runs_again_when_its_certificate_has_expired(server, tmp_path):
    certificate, key = own_pair(server)
    script = 'echo >> "$0.runs"; cat "$0"'
    plugin = {"command": "sh", "args": ["-c", script, f"{tmp_path}/credential"]}
    client = sync.Client(with_user(server, tmp_path, exec=plugin))
    for hours, runs in (-1, 1), (1, 2), (1, 2):
        expiry = (datetime.now(UTC) + timedelta(hours=hours)).strftime("%Y-%m-%dT%H:%M:%SZ")
        status = {"clientCertificateData": certificate, "clientKeyData": key}
        status["expirationTimestamp"] = expiry
        (tmp_path / "credential").write_text(json.dumps({"status": status}))
        assert client.pods()
        assert len((tmp_path / "credential.runs").read_text()) == runs


def test_certificate_files_are_read_again_and_half_a_change_breaks_nothing(
    server, tmp_path, caplog
):
    (other := tmp_path / "other").mkdir()
    Authority(other).ensure_server(["127.0.0.1"])
    for kind in "crt", "key":
        shutil.copy(other / f"server.{kind}", tmp_path / kind)
    files = {"client-certificate": "crt", "client-key": "key"}
    client = sync.Client(with_user(server, tmp_path, **files))
    with pytest.raises(StreamError):  # the handshake fails, so there is no 401 to go by
        client.pods()
    for kind, text in zip(("crt", "key"), own_pair(server), strict=True):
        (tmp_path / kind).write_text(text)
    assert client.pods()
    shutil.copy(other / "server.crt", tmp_path / "crt")
    assert client.pods()
    assert "keeping the old credentials" in caplog.text


@pytest.mark.parametrize(
    ("policy", "why"),
    [
        ({"credentialPluginPolicy": "DenyAll"}, "is not allowed"),
        ({"credentialPluginPolicy": "Denyall"}, "is not allowed"),
        ({"credentialPluginAllowlist": [{"name": "sh"}]}, "needs the policy Allowlist"),
        ({"credentialPluginPolicy": "Allowlist", "credentialPluginAllowlist": 1}, "not a kuberc"),
    ],
)
async def test_the_library_keeps_kubectls_policy_and_a_node_does_not(
    gateway, tmp_path, monkeypatch, policy, why
):
    (tmp_path / ".kube").mkdir()
    (tmp_path / ".kube/kuberc").write_text(json.dumps({"kind": "Preference"} | policy))
    monkeypatch.setenv("HOME", str(tmp_path))
    script = """touch "$0"; echo '{"status": {"token": "t"}}'"""
    config = gateway.kubeconfig(exec={"command": "sh", "args": ["-c", script, f"{tmp_path}/ran"]})
    with pytest.raises(ConfigError, match=why):
        await Client(config).run(*ECHO)
    assert not (tmp_path / "ran").exists()
    assert await ApiClient.for_node(config).get("/api/v1/pods")
