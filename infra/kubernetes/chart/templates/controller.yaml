{{- if .Values.controller.enabled }}
{{- $self := list . "controller" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "ranksnap.metadata" $self | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "ranksnap.selector" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "ranksnap.selector" $self | nindent 8 }}
    spec:
      {{- include "ranksnap.pod" . | nindent 6 }}
      {{- include "ranksnap.placement" $self | nindent 6 }}
      serviceAccountName: {{ .Release.Name }}-controller
      containers:
        - name: controller
          {{- include "ranksnap.image" . | nindent 10 }}
          {{- include "ranksnap.unprivileged" . | nindent 10 }}
          args:
            - kubernetes
            - controller
            - --apiserver=https://kubernetes.default.svc
            - --credentials=/var/run/secrets/kubernetes.io/serviceaccount
            - --keep-outdated={{ .Values.controller.keepOutdated | default "10m" }}
          env:
            - {name: RANKSNAP_API, value: {{ include "ranksnap.api" . | quote }}}
            - name: RANKSNAP_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.secrets.controller }}, key: RANKSNAP_TOKEN}
            {{- if .Values.server.tlsSecret }}
            - {name: SSL_CERT_FILE, value: /etc/ranksnap/tls/ca.crt}
            {{- end }}
          resources: {{- toYaml .Values.controller.resources | nindent 12 }}
      {{- with .Values.server.tlsSecret }}
          volumeMounts:
            - {name: tls, mountPath: /etc/ranksnap/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}
      {{- end }}
{{- end }}
