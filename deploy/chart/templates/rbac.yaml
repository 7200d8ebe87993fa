{{- $agent := print .Release.Name "-agent" }}
{{- $hook := print .Release.Name "-uninstall" }}
{{- $events := print .Release.Name "-events" }}
# No pod may change a Node: a node is labelled with its own kubelet's credentials.
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $agent }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $agent }}}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ quote .Release.Name }}], verbs: [get]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ quote .Release.Name }}], verbs: [get, patch]}
  {{- if include "streamsrv.identity" . }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ .Release.Name }}-identity], verbs: [get]}
  - {apiGroups: [""], resources: [services], resourceNames: [{{ .Release.Name }}-webhook-0, {{ .Release.Name }}-webhook-1], verbs: [get]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $agent }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $agent }}}
subjects: [{kind: ServiceAccount, name: {{ $agent }}, namespace: {{ quote .Release.Namespace }}}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $agent }}}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $agent }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $agent }}}
subjects: [{kind: ServiceAccount, name: {{ $agent }}, namespace: {{ quote .Release.Namespace }}}]
---
# A Node's Events are kept in the namespace `default`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $events }}, namespace: default}
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $events }}, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $events }}}
subjects: [{kind: ServiceAccount, name: {{ $agent }}, namespace: {{ quote .Release.Namespace }}}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $hook }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $hook }}}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ quote .Release.Name }}], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $hook }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $hook }}}
subjects: [{kind: ServiceAccount, name: {{ $hook }}, namespace: {{ quote .Release.Namespace }}}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $hook }}}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $hook }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $hook }}}
subjects: [{kind: ServiceAccount, name: {{ $hook }}, namespace: {{ quote .Release.Namespace }}}]
