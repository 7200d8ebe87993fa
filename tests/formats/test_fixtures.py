"""The stored files are fit to publish."""

import base64
import json
import re

import pytest

from . import snapshot
from .stored import FIXTURES


def holds_a_key(data):
    """As PEM, or as PEM within base64, as in a kubeconfig."""
    runs = re.findall(rb"[A-Za-z0-9+/]{64,}", data)
    decoded = [base64.b64decode(run[: len(run) // 4 * 4]) for run in runs]
    return any(b"PRIVATE KEY-----" in text for text in (data, *decoded))


def test_a_key_would_be_found(tmp_path):
    snapshot.restore(json.loads((FIXTURES / "state-1.json").read_text()), tmp_path)
    for name in "ca.key", "kubeconfig":
        assert holds_a_key((tmp_path / "server/state" / name).read_bytes())


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.iterdir()))
def test_no_fixture_holds_a_private_key_or_a_local_path(name):
    data = (FIXTURES / name).read_bytes()
    assert not holds_a_key(data)
    assert not re.search(rb"/(tmp|home|root)/\w", data)
