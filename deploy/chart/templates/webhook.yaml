{{- if include "streamsrv.identity" . }}
{{- $name := print .Release.Name "-webhook" }}
{{- $hosts := list }}
{{- range until 2 }}{{ $hosts = append $hosts (printf "%s-%d.%s.svc" $name . $.Release.Namespace) }}{{ end }}
{{- /* The keys and tokens are made once, and then kept. */}}
{{- $files := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $files }}
  {{- $ca := genCA "streamsrv-webhook-ca" 3650 }}
  {{- $server := genSignedCert $name nil $hosts 3650 $ca }}
  {{- $files = dict "ca.crt" (b64enc $ca.Cert) "server.crt" (b64enc $server.Cert) "server.key" (b64enc $server.Key) }}
  {{- range list "admission.token" "node.token" }}{{ $_ := set $files . (randAlphaNum 48 | lower | b64enc) }}{{ end }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "streamsrv.labels" . | nindent 4 }}
data: {{ toJson $files }}
---
# What the agents put into each node's identity.kubeconfig. It cannot be used to leave a note.
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}-identity
  labels: {{- include "streamsrv.labels" . | nindent 4 }}
data: {{ pick $files "ca.crt" "node.token" | toJson }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "streamsrv.labels" . | nindent 4 }}
spec:
  replicas: 2
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  minReadySeconds: 20  # a replica names nobody at first, so the other must not restart until later
  selector:
    matchLabels: {{- include "streamsrv.labels" . | nindent 6 }}
      app.kubernetes.io/component: webhook
  template:
    metadata:
      labels: {{- include "streamsrv.labels" . | nindent 8 }}
        app.kubernetes.io/component: webhook
      annotations:
        streamsrv/files: {{ toJson $files | sha256sum | trunc 12 | quote }}
    spec:
      automountServiceAccountToken: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: {{ toJson .Values.webhook.tolerations }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector: {matchLabels: {app.kubernetes.io/component: webhook}}
      containers:
        - name: webhook
          image: {{ include "streamsrv.image" . | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args: [webhook, --replica, "--listen=:10351", --state-dir=/run/webhook]
          ports: [{name: https, containerPort: 10351}]
          # There is no readiness probe: a replica cannot tell that it was left out of its Service.
          livenessProbe: {tcpSocket: {port: https}, initialDelaySeconds: 30}
          resources: {{ toJson .Values.webhook.resources }}
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts: [{name: files, mountPath: /run/webhook, readOnly: true}]
      volumes: [{name: files, secret: {secretName: {{ $name }}}}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "streamsrv.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "streamsrv.labels" . | nindent 6 }}
      app.kubernetes.io/component: webhook
{{- range until 2 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-{{ . }}
  labels: {{- include "streamsrv.labels" $ | nindent 4 }}
spec:
  selector: {statefulset.kubernetes.io/pod-name: {{ $name }}-{{ . }}}
  publishNotReadyAddresses: true
  ports: [{name: https, port: 10351, targetPort: https}]
{{- end }}
---
# Each replica is a webhook of its own, and so sees every request. A node needs only one of them.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: {{ .Release.Name }}-identity
  labels: {{- include "streamsrv.labels" . | nindent 4 }}
webhooks:
{{- range $replica := until 2 }}
{{- range $kind, $resources := dict "pods" (list "pods/exec" "pods/attach" "pods/portforward") "nodes" (list "nodes/proxy") }}
  - name: {{ $kind }}-{{ $replica }}.identity.streamsrv
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 2
    clientConfig:
      caBundle: {{ get $files "ca.crt" }}
      service:
        namespace: {{ quote $.Release.Namespace }}
        name: {{ $name }}-{{ $replica }}
        port: 10351
        path: /admit/{{ get $files "admission.token" | b64dec }}
    rules: [{apiGroups: [""], apiVersions: [v1], operations: [CONNECT], resources: {{ toJson $resources }}}]
    {{- if eq $kind "nodes" }}
    matchConditions:
      - {name: sessions, expression: "has(object.path) && object.path.matches('exec|attach|portForward')"}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
