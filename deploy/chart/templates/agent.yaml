{{- $waiting := list (print "--timeout=" .Values.timeout) }}
{{- if .Values.force }}{{ $waiting = append $waiting "--force" }}{{ end }}
{{- $install := concat $waiting (include "streamsrv.wantedFlags" . | fromJsonArray) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-agent
  labels: {{- include "streamsrv.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "streamsrv.labels" . | nindent 6 }}
      app.kubernetes.io/component: agent
  # The Lease sets the pace. A node's old pod stays until its new one is ready, so --wait waits for all.
  updateStrategy:
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  minReadySeconds: 10  # a kubelet that restarts reports every pod as ready for a moment
  template:
    metadata:
      labels: {{- include "streamsrv.labels" . | nindent 8 }}
        app.kubernetes.io/component: agent
      annotations:
        # What `streamsrv sessions` runs in this pod, to reach the server on its host
        streamsrv/sessions-command: >-
          ["busybox", "nsenter", "-t", "1", "-m", "--", "/opt/streamsrv/current/bin/streamsrv",
          "sessions", "answer", "--cri-listen=/run/streamsrv/relay.sock"]
    spec:
      serviceAccountName: {{ .Release.Name }}-agent
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: kubernetes.io/os, operator: In, values: [linux]}
                  {{- range $key, $value := .Values.nodeSelector }}
                  - {key: {{ quote $key }}, operator: In, values: [{{ quote $value }}]}
                  {{- end }}
              # A node that is no longer selected keeps its pod until it is uninstalled.
              - matchExpressions:
                  - {key: streamsrv/release, operator: In, values: [{{ quote .Release.Name }}]}
      hostPID: true
      containers:
        - name: agent
          image: {{ include "streamsrv.image" . | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - agent
            - --namespace={{ .Release.Namespace }}
            - --release={{ .Release.Name }}
            - node
            - --node=$(NODE)
            - --revision={{ include "streamsrv.revision" . }}
            - {{ print "--install-flags=" (toJson $install) | replace "$" "$$" | quote }}
            - {{ print "--uninstall-flags=" (toJson $waiting) | quote }}
            - --ready-file=/run/agent/ready
            {{- if include "streamsrv.identity" . }}
            - --webhook-service={{ .Release.Name }}-webhook-0
            - --webhook-service={{ .Release.Name }}-webhook-1
            {{- end }}
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          # It passes once the node is converted.
          readinessProbe:
            exec: {command: [busybox, test, -e, /run/agent/ready]}
            timeoutSeconds: 10
          resources: {{ toJson .Values.resources }}
          # Enough to enter the host's namespaces, and so as good as root there.
          securityContext:
            runAsUser: 0
            capabilities: {drop: [ALL], add: [SYS_ADMIN, SYS_CHROOT, SYS_PTRACE]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: agent, mountPath: /run/agent}
      volumes:
        - {name: agent, emptyDir: {medium: Memory}}
