# For `streamsrv serve --register-node --bootstrap-kubeconfig`. Once a node has its client
# certificate, the API server's Node authorizer gives it the rest.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: streamsrv-bootstrap}
rules:
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [create, watch]
  # Has the first client certificate approved automatically. Remove it to approve by hand.
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests/nodeclient]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: streamsrv-bootstrap}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: streamsrv-bootstrap}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:bootstrappers:streamsrv"}
---
# Has a node's renewal of its own client certificate approved automatically.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: streamsrv-renewal}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:certificates.k8s.io:certificatesigningrequests:selfnodeclient
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
