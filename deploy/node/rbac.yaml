# For `streamsrv serve --register-node --bootstrap-kubeconfig`. Once a node has its client
# certificate, the API server's Node authorizer grants every other permission that it needs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: streamsrv-bootstrap}
rules:
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [create, watch]
  # Lets the controller manager approve the first client certificate. Remove it to approve by hand.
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
# Lets the controller manager approve a node's renewal of its own client certificate.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: streamsrv-renewal}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:certificates.k8s.io:certificatesigningrequests:selfnodeclient
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
