"""Run one command in a pod, and stream another: python client.py POD"""

import sys

import trio

import streamsrv


async def main(pod: str) -> None:
    client = streamsrv.Client()

    result = await client.run(pod, ["tr", "a-z", "A-Z"], stdin=b"hello")
    print(f"{result.stdout.decode()}, exit code {result.exit_code}")

    countdown = ["sh", "-c", "for n in 3 2 1; do echo $n; done; exit 7"]
    async with client.exec(pod, countdown, stdio=streamsrv.Stdio(stderr=False)) as process:
        assert process.stdout
        async for data in process.stdout:
            print(data.decode(), end="", flush=True)
        print("exit code", await process.wait())


trio.run(main, sys.argv[1])
