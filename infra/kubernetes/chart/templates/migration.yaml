{{- $self := list . "migration" -}}
# A server would migrate the database too. This way, an upgrade that cannot stops before any pod is replaced.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "ranksnap.metadata" $self | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  template:
    metadata:
      labels: {{- include "ranksnap.selector" $self | nindent 8 }}
    spec:
      {{- include "ranksnap.pod" . | nindent 6 }}
      {{- include "ranksnap.placement" $self | nindent 6 }}
      automountServiceAccountToken: false
      restartPolicy: Never
      containers:
        - name: migration
          {{- include "ranksnap.image" . | nindent 10 }}
          {{- include "ranksnap.unprivileged" . | nindent 10 }}
          args: [server, --migrate-only]
          env:
            - name: RANKSNAP_DATABASE
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.secrets.server }}, key: RANKSNAP_DATABASE}
