# For `streamsrv serve --cluster-kubeconfig`: lets it authenticate and authorize its clients.
# A server with --register-node needs node/rbac.yaml instead.
apiVersion: v1
kind: ServiceAccount
metadata: {name: streamsrv, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: streamsrv-reviewer}
rules:
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: streamsrv-reviewer}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: streamsrv-reviewer}
subjects:
  - {kind: ServiceAccount, name: streamsrv, namespace: kube-system}
