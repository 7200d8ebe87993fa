{{- define "streamsrv.image" -}}
{{ required "set image to the one that you have built from deploy/Dockerfile" .Values.image }}
{{- end }}

{{/* The names of the cluster's admission rules that can see an exec, with a space before each */}}
{{- define "streamsrv.execRules" -}}
{{- $group := "admissionregistration.k8s.io/v1" -}}
{{- range $kind := list "ValidatingWebhookConfiguration" "MutatingWebhookConfiguration" "ValidatingAdmissionPolicy" "MutatingAdmissionPolicy" -}}
  {{- range $version := list $group (print $group "beta1") -}}
    {{- if $.Capabilities.APIVersions.Has (print $version "/" $kind) -}}
      {{- range $object := (lookup $version $kind "" "").items -}}
        {{- $rules := dig "spec" "matchConstraints" "resourceRules" list $object -}}
        {{- range $object.webhooks -}}
          {{- /* Ours denies nothing. */ -}}
          {{- if not (hasSuffix ".identity.streamsrv" .name) }}{{ $rules = concat $rules (.rules | default list) }}{{ end -}}
        {{- end -}}
        {{- range $rule := $rules -}}
          {{- $isCore := or (has "" $rule.apiGroups) (has "*" $rule.apiGroups) -}}
          {{- $isConnect := or (has "CONNECT" $rule.operations) (has "*" $rule.operations) -}}
          {{- range list "pods/exec" "pods/*" "*/exec" "*/*" -}}
            {{- if and $isCore $isConnect (has . $rule.resources) }} {{ $kind }}/{{ $object.metadata.name }}{{ end -}}
          {{- end -}}
        {{- end -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* "true" if built-in commands are to be on, and otherwise empty */}}
{{- define "streamsrv.builtins" -}}
{{- if ne (toString .Values.builtins) "auto" -}}
  {{- if .Values.builtins }}true{{ end -}}
{{- else if not (lookup "v1" "Namespace" "" "kube-system") -}}
  {{- fail "the cluster's admission rules cannot be seen from here; set builtins to true or false" -}}
{{- else if include "streamsrv.execRules" . -}}
  {{- $names := include "streamsrv.execRules" . | trim | splitList " " | uniq | join ", " -}}
  {{- fail (printf "built-in commands could step around the admission rules on pods/exec in %s; set builtins to true or false" $names) -}}
{{- else -}}
  true
{{- end -}}
{{- end }}

{{/* "true" if the identity webhook is to run, and otherwise empty */}}
{{- define "streamsrv.identity" -}}
{{- if or .Values.auditLog .Values.recordDir .Values.requireIdentity }}true{{ end -}}
{{- end }}

{{/* What a node is to have, as a JSON list of arguments for `streamsrv install` */}}
{{- define "streamsrv.wantedFlags" -}}
{{- $flags := list (ternary "--bypass" "--no-bypass" .Values.bypass) "--" -}}
{{- with .Values.auditLog }}{{ $flags = append $flags (print "--audit-log=" .) }}{{ end -}}
{{- with .Values.recordDir -}}
  {{- $flags = append $flags (print "--record-dir=" .) -}}
  {{- $flags = append $flags (print "--record-retention=" $.Values.recordRetention) -}}
  {{- $flags = append $flags (printf "--record-total=%d" (mul $.Values.recordTotalMiB 1048576)) -}}
{{- end -}}
{{- if include "streamsrv.identity" . }}{{ $flags = append $flags "--identity-kubeconfig=/etc/streamsrv/identity.kubeconfig" }}{{ end -}}
{{- if .Values.requireIdentity }}{{ $flags = append $flags "--require-identity" }}{{ end -}}
{{- if .Values.recordInput }}{{ $flags = append $flags "--record-input" }}{{ end -}}
{{- if .Values.toolbox }}{{ $flags = append $flags "--toolbox=/opt/streamsrv/current/bin/busybox" }}{{ end -}}
{{- if include "streamsrv.builtins" . }}{{ $flags = append $flags "--builtins" }}{{ end -}}
{{- if .Values.handoff -}}
  {{- if not (has "--builtins" $flags) }}{{ fail "handoff needs built-in commands; set builtins to true" }}{{ end -}}
  {{- $flags = concat $flags (list "--handoff" (print "--listen=" .Values.handoffListen)) -}}
{{- end -}}
{{- concat $flags .Values.extraFlags | toJson -}}
{{- end }}

{{/* The same for two revisions of the release that want the same of a node */}}
{{- define "streamsrv.revision" -}}
{{- print "r" (print (include "streamsrv.image" .) (include "streamsrv.wantedFlags" .) | sha256sum | trunc 12) -}}
{{- end }}

{{- define "streamsrv.labels" -}}
app.kubernetes.io/name: streamsrv
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}
