apiVersion: v1
kind: Pod
metadata: {name: sleeper, namespace: default, labels: {app: sleeper}}
spec:
  nodeName: real
  terminationGracePeriodSeconds: 1
  containers:
    - {name: main, image: "localhost/busybox:lab", imagePullPolicy: Never, command: [sleep, inf]}
---
apiVersion: v1
kind: Pod
metadata: {name: shell, namespace: default}
spec:
  nodeName: real
  terminationGracePeriodSeconds: 1
  containers:
    - {name: main, image: "localhost/busybox:lab", imagePullPolicy: Never, command: [sh], stdin: true, tty: true}
