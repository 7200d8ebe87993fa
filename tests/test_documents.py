"""YAML means to us what it means to kubectl, which these tests ask."""

import json
import subprocess

import pytest

from streamsrv.common.documents import load_documents
from streamsrv.common.errors import ConfigError
from tests.support.tools import need

HEAD = "apiVersion: example.com/v1\nkind: Thing\nmetadata: {name: a}\n"
SCALARS = """12:30 1:30:45 190:20:30.15 2024-01-02 2001-12-14t21:59:43.10-05:00 y n Y yes No ON off
    oN tRUE ~ null Null nULL 0 -0 +1 007 08 0o17 0x1F 0X1f -0x1f 0b101 1_000 _1 1_ 1.0 1.5 1. .5 -.5
    1e3 1E-2 1e 1.2.3 0.1_0 = << . +.5 9223372036854775807 '1' "\\x41\\u00e9" 'it''s' a#b"""
STRUCTURES = [
    "!!str 5",
    "!!float 5",
    "!!binary aGk=",
    "!custom text",
    "|\n    two\n    lines",
    ">-\n    one\n    line",
    "{1: a, true: b, 1.5: c, 0x10: d}",
    "{a: 1, a: 2}",
    "[&x {a: 1, b: 1}, {<<: *x, b: 2}, {b: 2, <<: *x}]",
    "[&p {a: 1}, &q {a: 2, b: 2}, {<<: [*p, *q]}]",
    "[&r 1, &r 2, *r]",
]


def read_by_kubectl(data):
    argv = [need("kubectl"), "--kubeconfig=/dev/null", "label", "--local", "-f-", "a=b", "-ojson"]
    done = subprocess.run(argv, input=data, capture_output=True)
    return json.loads(done.stdout)["values"] if done.returncode == 0 else None


def test_values_are_read_as_by_kubectl():
    values = SCALARS.split() + STRUCTURES
    data = (HEAD + "values:\n" + "".join(f"  - {value}\n" for value in values)).encode()
    ours, theirs = load_documents(data)[0]["values"], read_by_kubectl(data)
    for text, one, other in zip(values, ours, theirs, strict=True):
        assert json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True), text


def laughs(levels):
    rows = [f"&a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, levels)]
    return f"[&a0 lol, {', '.join(rows)}]"


@pytest.mark.parametrize(
    ("value", "why"),
    [
        (laughs(30), "aliases expand to more than 4 MiB"),
        ("[" * 20_000 + "]" * 20_000, "nest"),
        ("&a [*a]", "does not follow"),
        ("*missing", "does not follow"),
        ("{{ .Values.name }}", "template"),
        (".inf", "put it in quotes"),
        ("!!int five", "not a !!int"),
        ("{<<: 5}", "needs a mapping"),
        ("a: b: c", "mapping values are not allowed"),
    ],
    ids=lambda text: text[:20],
)
def test_what_kubectl_refuses_is_refused_with_its_place(value, why):
    data = f"{HEAD}values: {value}\n".encode()
    assert read_by_kubectl(data) is None
    with pytest.raises(ConfigError, match=f"line 4, column .*{why}"):
        load_documents(data)
