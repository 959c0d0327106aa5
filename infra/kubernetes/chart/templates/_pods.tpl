{{/* Each of these takes the chart's context, or a list of it and a component's name. */}}

{{- define "ranksnap.selector" -}}
app.kubernetes.io/name: ranksnap
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "ranksnap.metadata" -}}
name: {{ (first .).Release.Name }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "ranksnap.selector" . | nindent 2 }}
{{- end }}

{{- define "ranksnap.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
image: {{ printf "%s:%v" .Values.image.repository (kindIs "float64" $tag | ternary (int64 $tag) $tag) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* A Service's variables would begin with RANKSNAP_, as settings do. */}}
{{- define "ranksnap.pod" -}}
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
{{- range . }}
  - name: {{ quote . }}
{{- end }}
{{- end }}
{{- end }}

{{/* For every pod but the agent's. Copies keep apart, so that draining a node leaves one. */}}
{{- define "ranksnap.placement" -}}
nodeSelector: {{- toYaml ((first .).Values.nodeSelector | default dict) | nindent 2 }}
tolerations: {{- toYaml ((first .).Values.tolerations | default list) | nindent 2 }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "ranksnap.selector" . | nindent 8 }}
{{- end }}

{{/* A drain must not take the last copy, since the jobs that it evicts need one to be saved and to return. */}}
{{- define "ranksnap.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "ranksnap.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "ranksnap.selector" . | nindent 6 }}
{{- end }}

{{- define "ranksnap.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* What the servers and the agents must agree on. The last of the list is the folder of Temporal's keys. */}}
{{- define "ranksnap.sharedEnv" -}}
{{- $values := (first .).Values -}}
- name: RANKSNAP_TEMPORAL
  value: {{ required "set temporal.address to Temporal's HOST:PORT" $values.temporal.address | quote }}
- name: RANKSNAP_TEMPORAL_NAMESPACE
  value: {{ quote $values.temporal.namespace }}
- name: RANKSNAP_STORE
  value: {{ required "set store to a URL such as s3://bucket/prefix, or to a shared folder" $values.store | quote }}
{{- if $values.temporal.tlsSecret }}
- {name: RANKSNAP_TEMPORAL_CERTIFICATE, value: {{ last . }}/tls.crt}
- {name: RANKSNAP_TEMPORAL_KEY, value: {{ last . }}/tls.key}
- {name: RANKSNAP_TEMPORAL_CA, value: {{ last . }}/ca.crt}
{{- end }}
{{- if $values.encryptionSecret }}
- {name: RANKSNAP_ENCRYPTION_KEYS, value: {{ dir (last .) }}/encryption/keys}
{{- end }}
{{- range $name, $value := $values.env }}
- name: {{ quote $name }}
  value: {{ toString $value | replace "$" "$$" | quote }}
{{- end }}
{{- end }}

{{- define "ranksnap.api" -}}
{{ if .Values.server.tlsSecret }}https{{ else }}http{{ end }}://{{ .Release.Name }}-server.{{ .Release.Namespace }}.svc:7480
{{- end }}
