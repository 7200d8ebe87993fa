# The image that you have built from deploy/Dockerfile, and pushed. Give each build a tag of its own:
# nodes are upgraded when this text changes.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Only nodes with these labels are converted. A node that loses them is uninstalled.
nodeSelector: {}
tolerations: [{operator: Exists}]
nodesAtOnce: 1

# A file on each node that gets a line for the start and the end of every session
auditLog: ""
# A folder on each node for recordings. recordInput includes passwords that are typed or piped in.
recordDir: ""
recordInput: false
# A recording is deleted at this age, or to keep a node's within this size. 0 is no limit.
recordRetention: 720h
recordTotalMiB: 2048
# Refuse a session whose user is not known. While both replicas of the webhook are down, that is all.
requireIdentity: false
# The webhook that tells nodes who has asked. It runs if any of the above is on.
webhook:
  tolerations: []
  resources:
    requests: {cpu: 100m, memory: 64Mi}
# Lend busybox to images that lack a program, such as a shell
toolbox: false
# Jobs and exec options. auto is true, unless the cluster has an admission rule on pods/exec, which
# built-in commands could step around: then you must choose true or false.
builtins: auto
# Let admitted clients bring their streams straight to the node. It needs built-in commands, and
# opens this port on each node; "[::]:10350" serves IPv6 too.
handoff: false
handoffListen: ":10350"
# More flags of `streamsrv serve`
extraFlags: []

# While streamsrv cannot run, lead the kubelet straight to its runtime, unaudited.
# With false, the node is NotReady for that long.
bypass: true
# End running jobs for a restart or an uninstall, instead of waiting for them
force: false
# How long a node has to prove its change, before it undoes that
timeout: 3m

resources:
  requests: {cpu: 10m, memory: 64Mi}
