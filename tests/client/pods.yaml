apiVersion: v1
kind: Pod
metadata: {name: sleeper}
spec:
  containers:
    - {name: main, command: [sleep, inf]}
---
apiVersion: v1
kind: Pod
metadata: {name: shell}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - {name: main, command: [sh], stdin: true, tty: true}
---
apiVersion: v1
kind: Pod
metadata:
  name: pair
  namespace: shop
  labels: {app: pair}
  annotations: {kubectl.kubernetes.io/default-container: second}
spec:
  containers:
    - {name: first, command: [sh, -c, "seq 3; exec sleep inf"], env: [{name: WHO, value: first}]}
    - {name: second, command: [sleep, inf], env: [{name: WHO, value: second}]}
