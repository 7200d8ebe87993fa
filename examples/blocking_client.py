"""Write a file in a pod, run a command on it, and stream another: python blocking_client.py POD"""

import sys

from streamsrv.sync import Client

client, pod = Client(), sys.argv[1]

client.write_file(pod, "/tmp/greet.sh", 'echo "$GREETING from $PWD"\n')
result = client.run(pod, ["sh", "greet.sh"], workdir="/tmp", env={"GREETING": "hello"}, timeout=30)
print(result.stdout.decode(), end="")

with client.exec(pod, ["seq", "3", "-1", "1"]) as process:
    assert process.stdout
    for line in process.stdout.lines():
        print(line)
    sys.exit(process.wait())
