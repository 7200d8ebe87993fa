kind: Pod
metadata: {name: sleeper, labels: {app: sleeper}}
spec:
  containers: [{name: main, command: [sh, -c, "echo hello; exec sleep inf"]}]
---
kind: Pod
metadata: {name: pair, namespace: other}
spec:
  containers:
    - {name: one, command: [sleep, inf]}
    - {name: two, command: [sleep, inf]}
---
kind: Pod
metadata: {name: finished, namespace: other}
spec:
  restartPolicy: Never
  containers: [{name: main, command: ["true"]}]
---
# One container for each transport's attach, which ends it.
kind: Pod
metadata: {name: readers, namespace: other}
spec:
  restartPolicy: Never
  containers:
    - {name: websocket, stdin: true, command: &reader [sed, "s/^/read /; q"]}
    - {name: spdy, stdin: true, command: *reader}
    - {name: h2, stdin: true, command: *reader}
