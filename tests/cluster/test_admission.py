import re

import pytest

from streamsrv.common.errors import ConfigError
from streamsrv.server.cluster.admission import admit
from .support import container, manifest

SECRET = {"name": "A", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
PROBE = {"tcpSocket": {"port": 80}}


@pytest.mark.parametrize(
    "fields",
    [
        {"hostUsers": False},
        {"hostAliases": [{"ip": "127.0.0.1", "hostnames": ["a"]}]},
        {"runtimeClassName": "sandboxed"},
        {"os": {"name": "windows"}},
        {"volumes": [{"name": "kube-api-access-a"}, {"name": "data"}]},
        {"addedInALaterRelease": False},
        {"initContainers": [container(name="a", restartPolicy="Always", startupProbe=PROBE)]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_pods_unmet_need_is_named(fields):
    with pytest.raises(ConfigError, match=f"cannot provide spec.{next(iter(fields))}"):
        admit(manifest(**fields))


@pytest.mark.parametrize(
    "fields",
    [
        {"command": []},
        {"env": [SECRET]},
        {"envFrom": [{"configMapRef": {"name": "c"}}]},
        {"securityContext": {"readOnlyRootFilesystem": True}},
        {"resources": {"limits": {"memory": "1Gi"}}},
        {"lifecycle": {"preStop": {"sleep": {"seconds": 1}}}},
        {"ports": [{"containerPort": 80, "hostPort": 8080}]},
        {"livenessProbe": {"grpc": {"port": 80}}},
        {"readinessProbe": {"httpGet": {"port": 80, "host": "elsewhere.invalid"}}},
        {"restartPolicy": "Never"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_containers_unmet_need_is_named(fields):
    with pytest.raises(ConfigError, match=re.escape(f"spec.containers[0].{next(iter(fields))}")):
        admit(manifest(container(**fields)))


def test_what_asks_for_nothing_more_than_a_process_is_admitted():
    main = container(
        resources={"requests": {"cpu": "1"}},
        securityContext={},
        ports=[{"containerPort": 80, "hostPort": 80}],
        livenessProbe=PROBE,
    )
    pod = manifest(main, name="plain", hostNetwork=True, os={"name": "linux"}, priority=0)
    assert admit(pod).key == ("default", "plain")
