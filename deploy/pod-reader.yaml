# With rbac.yaml and `--runtime cri`, it lets the server show pods as the cluster does. RBAC cannot
# limit this to one node, so whoever has the account's token can read the spec of every pod.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: streamsrv-pod-reader}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: streamsrv-pod-reader}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: streamsrv-pod-reader}
subjects:
  - {kind: ServiceAccount, name: streamsrv, namespace: kube-system}
