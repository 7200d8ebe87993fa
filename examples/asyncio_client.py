"""Run a command in all the running pods at once: python asyncio_client.py [SELECTOR]"""

import asyncio
import sys

from streamsrv.aio import Client


async def main(selector: str | None = None) -> None:
    client = Client()
    pods = [pod for pod in await client.pods(selector) if pod.phase == "Running"]
    results = await asyncio.gather(*(client.run(pod, ["uname"], timeout=30) for pod in pods))
    for pod, result in zip(pods, results, strict=True):
        print(pod.name, result.stdout.decode().strip())


asyncio.run(main(*sys.argv[1:]))
