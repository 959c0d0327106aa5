{{- $self := list . "server" -}}
{{- $inFolder := hasPrefix "/" .Values.store -}}
apiVersion: v1
kind: Service
metadata: {{- include "ranksnap.metadata" $self | nindent 2 }}
spec:
  selector: {{- include "ranksnap.selector" $self | nindent 4 }}
  ports:
    - {name: api, port: 7480, targetPort: api}
---
{{ include "ranksnap.budget" $self }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "ranksnap.metadata" $self | nindent 2 }}
spec:
  replicas: {{ .Values.server.replicas }}
  selector:
    matchLabels: {{- include "ranksnap.selector" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "ranksnap.selector" $self | nindent 8 }}
    spec:
      {{- include "ranksnap.pod" . | nindent 6 }}
      {{- include "ranksnap.placement" $self | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: server
          {{- include "ranksnap.image" . | nindent 10 }}
          {{- if $inFolder }}
          # The agents write the folder as root, and let nobody else in.
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          {{- else }}
          {{- include "ranksnap.unprivileged" . | nindent 10 }}
          {{- end }}
          args: [server, "--listen=0.0.0.0:7480"]
          envFrom:
            - secretRef: {name: {{ quote .Values.secrets.shared }}, optional: true}
            - secretRef: {name: {{ quote .Values.secrets.server }}}
          env:
            {{- include "ranksnap.sharedEnv" (list . "/etc/ranksnap/temporal") | nindent 12 }}
            {{- if .Values.server.tlsSecret }}
            - {name: RANKSNAP_TLS_CERTIFICATE, value: /etc/ranksnap/tls/tls.crt}
            - {name: RANKSNAP_TLS_KEY, value: /etc/ranksnap/tls/tls.key}
            {{- end }}
          ports:
            - {name: api, containerPort: 7480}
          # No liveness probe: the server waits out outages, and a rollback may need it meanwhile.
          readinessProbe:
            httpGet: {path: /v1/health, port: api, scheme: {{ if .Values.server.tlsSecret }}HTTPS{{ else }}HTTP{{ end }}}
            periodSeconds: 3
            timeoutSeconds: 10
          resources: {{- toYaml .Values.server.resources | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $inFolder }}
            - {name: store, mountPath: {{ quote .Values.store }}}
            {{- end }}
            {{- if .Values.encryptionSecret }}
            - {name: encryption, mountPath: /etc/ranksnap/encryption, readOnly: true}
            {{- end }}
            {{- if .Values.server.tlsSecret }}
            - {name: tls, mountPath: /etc/ranksnap/tls, readOnly: true}
            {{- end }}
            {{- if .Values.temporal.tlsSecret }}
            - {name: temporal, mountPath: /etc/ranksnap/temporal, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $inFolder }}
        - {name: store, hostPath: {path: {{ quote .Values.store }}, type: Directory}}
        {{- end }}
        {{- with .Values.encryptionSecret }}
        - {name: encryption, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.server.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.temporal.tlsSecret }}
        - {name: temporal, secret: {secretName: {{ quote . }}}}
        {{- end }}
