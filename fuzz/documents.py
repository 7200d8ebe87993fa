"""YAML and JSON by kubectl's rules, as in manifests, kubeconfigs and baselines."""

import json
from contextlib import suppress

from streamsrv.common.documents import load_documents
from streamsrv.common.errors import ConfigError

SEEDS = [
    b"a: &x {b: [1, 0x1f, 1e3, 12:30, yes, ~]}\nc:\n  <<: *x\n  d: !!binary YQ==\n---\ne: |\n  f\n",
    b'{"a": [1.5, "\\ud800", null]} {"a": {}}',
]


def check(data: bytes) -> None:
    with suppress(ConfigError):
        json.dumps(load_documents(data), allow_nan=False, ensure_ascii=False).encode()
