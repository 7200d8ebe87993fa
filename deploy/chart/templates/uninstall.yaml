apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-uninstall
  labels: {{- include "streamsrv.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  template:
    metadata:
      labels: {{- include "streamsrv.labels" . | nindent 8 }}
        app.kubernetes.io/component: uninstall
    spec:
      serviceAccountName: {{ .Release.Name }}-uninstall
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      tolerations: {{ toJson .Values.tolerations }}
      nodeSelector: {kubernetes.io/os: linux}
      restartPolicy: OnFailure
      containers:
        - name: uninstall
          image: {{ include "streamsrv.image" . | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args: [agent, "--namespace={{ .Release.Namespace }}", "--release={{ .Release.Name }}", uninstall]
          resources: {{ toJson .Values.resources }}
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
