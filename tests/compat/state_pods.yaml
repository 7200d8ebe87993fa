# With --log-max-size=1024, this leaves a rotated log file beside the current one.
kind: Pod
metadata: {name: sleeper}
spec:
  containers:
    - name: main
      command: [sh, -c, "seq 100; until [ -e go ]; do sleep 0.01; done; printf last >&2; exec sleep inf"]
