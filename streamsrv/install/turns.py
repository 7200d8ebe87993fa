"""Whose turn it is to change: the nodes of one Helm release share a Lease.

A DaemonSet paces only its updates, and starts all its first pods at once.
"""

from streamsrv.wire.apiclient import ApiClient, unless


class NodeTurns:
    """One node's use of the Lease at `path`, whose holder is `TASK NODE...`. Its agent owns it.

    A turn does not expire, since a node that has fallen silent may have been broken by its change.
    It ends when its node gives it up or is deleted, or when the task is no longer wanted.
    """

    def __init__(self, api: ApiClient, path: str, node: str) -> None:
        self._api = api
        self._path = path
        self._node = node

    async def take(self, task: str, at_once: int) -> list[str]:
        """Empty if this node has its turn now, and otherwise the nodes that it must wait for."""
        while True:
            version, holders = await self._read(task)
            if self._node in holders:
                return []
            holders = [name for name in holders if await self._exists(name)]
            if len(holders) >= at_once:
                return holders
            if await self._write(version, task, [*holders, self._node]):
                return []

    async def give_up(self, task: str) -> None:
        while True:
            version, holders = await self._read(task)
            others = [name for name in holders if name != self._node]
            if others == holders or await self._write(version, task, others):
                return

    async def _read(self, task: str) -> tuple[str, list[str]]:
        lease = await self._api.get(self._path)
        words = lease.get("spec", {}).get("holderIdentity", "").split()
        return lease["metadata"]["resourceVersion"], words[1:] if words[:1] == [task] else []

    async def _write(self, version: str, task: str, holders: list[str]) -> bool:
        """False if another node has written first."""
        spec = {"holderIdentity": " ".join([task, *holders])}
        change = {"metadata": {"resourceVersion": version}, "spec": spec}
        return bool(await unless(409, self._api.patch(self._path, change)))

    async def _exists(self, node: str) -> bool:
        return bool(await unless(404, self._api.get(f"/api/v1/nodes/{node}")))
