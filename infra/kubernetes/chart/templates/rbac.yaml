{{- if .Values.controller.enabled }}
{{- $prefix := printf "%s-%s" .Release.Namespace .Release.Name }}
# Only the controller has any rights in Kubernetes. No other pod is given a token.
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "ranksnap.metadata" (list . "controller") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $prefix }}-controller
rules:
  - {apiGroups: [ranksnap.io], resources: [checkpoints, restores], verbs: [get, watch]}
  - {apiGroups: [ranksnap.io], resources: [checkpoints/status, restores/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # For warm starts: to see a pod become Ready, and a workload go.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [deployments, statefulsets], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $prefix }}-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $prefix }}-controller}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-controller, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $prefix }}-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: {{ quote .Values.controller.aggregateRoles }}
rules:
  - {apiGroups: [ranksnap.io], resources: [checkpoints, restores], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $prefix }}-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: {{ quote .Values.controller.aggregateRoles }}
rules:
  - apiGroups: [ranksnap.io]
    resources: [checkpoints, restores]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- end }}
