"""The requests about a pod that clients make of an API server before they stream."""

import json
from typing import Any
from urllib.parse import urlencode

from streamsrv.conform.assertions import Skip, expect, require, show
from streamsrv.conform.check import ONCE, ROBUST, Family
from streamsrv.conform.hints import BUFFERING
from streamsrv.conform.probe import Probe
from streamsrv.wire.remote.http import Headers

check = Family[Probe]("pod", ONCE)


async def _get(probe: Probe, path: str, headers: Headers = ()) -> Any:
    probe.need_dialect("apiserver")
    response = await probe.fetch("GET", path, headers)
    response.skip_on(403)
    response.expect_status(200)
    return json.loads(response.body)


def _list_path(probe: Probe, **query: str) -> str:
    """The path that lists the pod under test alone."""
    query["fieldSelector"] = f"metadata.name={probe.target.pod}"
    return f"{probe.target.pod_path.rpartition('/')[0]}?{urlencode(query)}"


async def _names(probe: Probe, **query: str) -> list[str]:
    listed = await _get(probe, _list_path(probe, **query))
    return [pod["metadata"]["name"] for pod in listed["items"]]


@check(ROBUST)
async def discovery(probe: Probe) -> None:
    """Discovery lists pods, with their exec and log."""
    names = {resource["name"] for resource in (await _get(probe, "/api/v1"))["resources"]}
    expect("the missing resources", {"pods", "pods/exec", "pods/log"} - names, set())


@check(ROBUST)
async def status(probe: Probe) -> None:
    """The pod's `status` subresource says that it is running."""
    pod = await _get(probe, f"{probe.target.pod_path}/status")
    expect("the phase", pod["status"]["phase"], "Running")


@check(ROBUST)
async def version(probe: Probe) -> None:
    """`/version` has every field that generated clients insist on."""
    fields = {"major", "minor", "gitVersion", "gitCommit", "gitTreeState", "buildDate"}
    fields |= {"goVersion", "compiler", "platform"}
    expect("the missing fields", fields - (await _get(probe, "/version")).keys(), set())


@check(ROBUST)
async def container_running(probe: Probe) -> None:
    """The container's status says that it is running, and since when, which stern waits for."""
    statuses = (await _get(probe, probe.target.pod_path))["status"]["containerStatuses"]
    (state,) = (each["state"] for each in statuses if each["name"] == probe.target.container)
    require(state.get("running", {}).get("startedAt"), "a time of start", show(state))


@check(ROBUST)
async def namespace_listed(probe: Probe) -> None:
    """The list of namespaces, without which k9s does not work, has the pod's."""
    names = [
        each["metadata"]["name"] for each in (await _get(probe, "/api/v1/namespaces"))["items"]
    ]
    require(probe.target.namespace in names, probe.target.namespace, show(names))


@check(ROBUST)
async def metadata_only(probe: Probe) -> None:
    """A client that asks only for the pod's metadata gets that."""
    accept = [("Accept", "application/json;as=PartialObjectMetadata;v=v1;g=meta.k8s.io")]
    pod = await _get(probe, probe.target.pod_path, accept)
    seen = pod["kind"], pod["metadata"]["name"]
    expect("the kind and name", seen, ("PartialObjectMetadata", probe.target.pod))


@check(ROBUST)
async def field_selector(probe: Probe) -> None:
    """A list that selects on `metadata.name`, as kr8s asks for a pod, holds that pod alone."""
    expect("the pods", await _names(probe), [probe.target.pod])


@check(ROBUST)
async def label_selector(probe: Probe) -> None:
    """A list leaves out the pods that its label selector does not match."""
    label = "streamsrv-conform-absent"
    expect("the pods", await _names(probe, labelSelector=label), [])
    expect("the pods", await _names(probe, labelSelector=f"!{label}"), [probe.target.pod])


@check(ROBUST)
async def table(probe: Probe) -> None:
    """The Table that `kubectl get` asks for has a row with the pod's name and status."""
    accept = [("Accept", "application/json;as=Table;v=v1;g=meta.k8s.io,application/json")]
    listed = await _get(probe, _list_path(probe), accept)
    if listed["kind"] != "Table":
        raise Skip("the server has no tables")
    names = [column["name"] for column in listed["columnDefinitions"]]
    row = dict(zip(names, listed["rows"][0]["cells"], strict=True))
    expect("the name and status", (row["Name"], row["Status"]), (probe.target.pod, "Running"))


@check(ROBUST)
async def watch(probe: Probe) -> None:
    """A watch begins at once with the pod as it is."""
    await _names(probe)
    probe.trace.hint = BUFFERING
    async with probe.request(
        "GET", _list_path(probe, watch="true", resourceVersion="0")
    ) as response:
        received = b""
        while b"\n" not in received:
            data = await response.receive_some()
            require(data, "an event", show(received))
            received += data
    probe.trace.hint = ""
    event = json.loads(received.partition(b"\n")[0])
    seen = event["type"], event["object"]["metadata"]["name"]
    expect("the first event", seen, ("ADDED", probe.target.pod))
