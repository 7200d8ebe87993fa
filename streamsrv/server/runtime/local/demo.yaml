# What `streamsrv serve` runs when it is given no --pods.
apiVersion: v1
kind: Pod
metadata:
  name: demo
  labels: {app: demo}
spec:
  containers:
    - name: main
      command: [sh, -c, 'while true; do date; sleep 5; done']
