# What the agents are to bring their nodes to. They may only read it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "streamsrv.labels" . | nindent 4 }}
data:
  revision: {{ include "streamsrv.revision" . | quote }}
  nodeSelector: {{ toJson .Values.nodeSelector | quote }}
  nodesAtOnce: {{ .Values.nodesAtOnce | int | quote }}
---
# Whose turn it is
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "streamsrv.labels" . | nindent 4 }}
