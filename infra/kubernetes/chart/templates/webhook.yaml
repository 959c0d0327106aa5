{{- if .Values.webhook.enabled }}
{{- $self := list . "webhook" }}
{{- $name := printf "%s-webhook" .Release.Name }}
{{- /* An upgrade keeps the certificate, so that the pods which are running stay trusted. */}}
{{- $tls := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $tls }}
{{- $authority := genCA $name 3650 }}
{{- $own := genSignedCert $name nil (list (printf "%s.%s.svc" $name .Release.Namespace)) 3650 $authority }}
{{- $tls = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $own.Cert) "tls.key" (b64enc $own.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata: {{- include "ranksnap.metadata" $self | nindent 2 }}
type: kubernetes.io/tls
data: {{- toYaml $tls | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "ranksnap.metadata" $self | nindent 2 }}
spec:
  selector: {{- include "ranksnap.selector" $self | nindent 4 }}
  ports:
    - {name: https, port: 8443, targetPort: https}
---
{{ include "ranksnap.budget" $self }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "ranksnap.metadata" $self | nindent 2 }}
spec:
  replicas: {{ .Values.webhook.replicas }}
  selector:
    matchLabels: {{- include "ranksnap.selector" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "ranksnap.selector" $self | nindent 8 }}
      annotations:
        checksum/certificate: {{ get $tls "tls.crt" | sha256sum | quote }}
    spec:
      {{- include "ranksnap.pod" . | nindent 6 }}
      {{- include "ranksnap.placement" $self | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: webhook
          {{- include "ranksnap.image" . | nindent 10 }}
          {{- include "ranksnap.unprivileged" . | nindent 10 }}
          args:
            - kubernetes
            - webhook
            - --host=0.0.0.0
            - --tls-certificate=/etc/ranksnap/tls/tls.crt
            - --tls-key=/etc/ranksnap/tls/tls.key
            - --client-folder={{ .Values.agent.folder }}/current
            - --socket-folder={{ .Values.agent.folder }}/node/socket
          ports:
            - {name: https, containerPort: 8443}
          readinessProbe:
            httpGet: {path: /health, port: https, scheme: HTTPS}
            periodSeconds: 3
            timeoutSeconds: 10
          resources: {{- toYaml .Values.webhook.resources | nindent 12 }}
          volumeMounts:
            - {name: tls, mountPath: /etc/ranksnap/tls, readOnly: true}
      volumes:
        - {name: tls, secret: {secretName: {{ $name }}}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ .Release.Namespace }}-{{ .Release.Name }}
webhooks:
  - name: run.ranksnap.io
    admissionReviewVersions: [v1]
    sideEffects: None
    # A job that ran unwrapped would be lost at its first preemption. Pods with no label never come here.
    failurePolicy: Fail
    objectSelector:
      matchExpressions:
        - {key: ranksnap.io/job, operator: Exists}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    clientConfig: &service
      caBundle: {{ get $tls "ca.crt" }}
      service: {name: {{ $name }}, namespace: {{ quote .Release.Namespace }}, port: 8443, path: /mutate}
  - name: warm-workloads.ranksnap.io
    admissionReviewVersions: [v1]
    sideEffects: None
    # Or the annotation would be ignored until the workload's next change.
    failurePolicy: Fail
    matchConditions:
      - name: annotated
        expression: >-
          (has(object.metadata.annotations) && 'ranksnap.io/warm-start' in object.metadata.annotations) ||
          (oldObject != null && has(oldObject.metadata.annotations) &&
          'ranksnap.io/warm-start' in oldObject.metadata.annotations)
    rules:
      - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [deployments, statefulsets]}
      - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE], resources: [jobs]}
    clientConfig: *service
  - name: warm-pods.ranksnap.io
    admissionReviewVersions: [v1]
    sideEffects: None
    # A server that starts cold is better than none.
    failurePolicy: Ignore
    matchConditions:
      - name: annotated
        expression: has(object.metadata.annotations) && 'ranksnap.io/warm-start' in object.metadata.annotations
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    clientConfig: *service
{{- end }}
