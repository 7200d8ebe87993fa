"""`streamsrv pods`"""

import json

import click

from streamsrv.client.podclient import PodClient
from streamsrv.client.podlist import list_pods
from streamsrv.common.errors import StreamError
from streamsrv.wire.remote.kubeapi import Json
from . import console
from .clusterflags import client_options
from .target import client_command, selector_option

_AS_TABLE = [("Accept", "application/json;as=Table;v=v1;g=meta.k8s.io")]


@client_command(
    "pods",
    "streamsrv pods -n shop",
    "streamsrv pods -A -l app=web -o json",
)
@selector_option
@click.option("-A", "--all-namespaces", is_flag=True, help="List the pods of every namespace.")
@click.option("-o", "--output", type=click.Choice(["wide", "name", "json"]), help="The format.")
@client_options
def command(
    client: PodClient, selector: str | None, all_namespaces: bool, output: str | None
) -> None:
    """List pods, as `kubectl get pods` does."""

    async def work() -> None:
        headers = [] if output in ("name", "json") else _AS_TABLE
        listed = await list_pods(client, selector, everywhere=all_namespaces, headers=headers)
        if output == "json":
            items = [{"apiVersion": "v1", "kind": "Pod"} | pod for pod in listed["items"]]
            lines = [json.dumps({"apiVersion": "v1", "kind": "List", "items": items}, indent=4)]
        elif output == "name":
            lines = [f"pod/{pod['metadata']['name']}" for pod in listed["items"]]
        else:
            lines = _table(listed, is_wide=output == "wide", with_namespace=all_namespaces)
        if not lines:
            where = "" if all_namespaces else f" in {client.namespace}"
            console.note(f"No pods found{where}.")
        await console.write_stdout("".join(f"{line}\n" for line in lines).encode())

    console.run(work)


def _table(table: Json, *, is_wide: bool, with_namespace: bool) -> list[str]:
    if "rows" not in table:
        raise StreamError("the server has sent no table; use -o json or -o name")
    columns = table["columnDefinitions"]
    shown = [at for at, column in enumerate(columns) if is_wide or not column.get("priority")]
    first = ["NAMESPACE"] if with_namespace else []
    rows = [first + [columns[at]["name"].upper() for at in shown]]
    for row in table["rows"]:
        first = [row["object"]["metadata"]["namespace"]] if with_namespace else []
        rows.append(first + [row["cells"][at] for at in shown])
    return console.table(rows) if table["rows"] else []
