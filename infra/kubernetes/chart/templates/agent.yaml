{{- $self := list . "agent" -}}
{{- $folder := .Values.agent.folder -}}
# Keepers must outlive this pod. So ranksnap is copied to the node, and the agent runs from there, among
# the node's mounts and in a cgroup that is not the pod's.
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "ranksnap.metadata" $self | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "ranksnap.selector" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "ranksnap.selector" $self | nindent 8 }}
    spec:
      {{- include "ranksnap.pod" . | nindent 6 }}
      automountServiceAccountToken: false
      hostNetwork: true
      hostPID: true
      # At a node's shutdown the kubelet stops such pods last, so jobs can still save themselves.
      priorityClassName: system-node-critical
      nodeSelector: {{- toYaml .Values.agent.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.agent.tolerations | nindent 8 }}
      initContainers:
        - name: install
          {{- include "ranksnap.image" . | nindent 10 }}
          securityContext: {runAsUser: 0, runAsGroup: 0, privileged: true}
          command: [/opt/ranksnap/bin/install-on-node, /opt/ranksnap, /host{{ if .Values.temporal.tlsSecret }}, /etc/ranksnap/temporal{{ end }}]
          volumeMounts:
            - {name: host, mountPath: /host}
            {{- if .Values.temporal.tlsSecret }}
            - {name: temporal, mountPath: /etc/ranksnap/temporal, readOnly: true}
            {{- end }}
        {{- if .Values.encryptionSecret }}
        - name: keys
          {{- include "ranksnap.image" . | nindent 10 }}
          securityContext: {runAsUser: 0, runAsGroup: 0, privileged: true}
          command: [install, -D, --mode=600, /etc/ranksnap/encryption/keys, /host/encryption/keys]
          volumeMounts:
            - {name: host, mountPath: /host}
            - {name: encryption, mountPath: /etc/ranksnap/encryption, readOnly: true}
        {{- end }}
      containers:
        - name: agent
          {{- include "ranksnap.image" . | nindent 10 }}
          securityContext: {runAsUser: 0, runAsGroup: 0, privileged: true}
          # tini stays in the pod, and passes SIGTERM on. If tini is killed, so is the agent.
          command: [/opt/ranksnap/tools/bin/tini, -s, --, setpriv, --pdeathsig=KILL]
          args:
            - nsenter
            - --target=1
            - --mount
            - --cgroup
            - {{ $folder }}/current/bin/leave-pod
            - systemd-run
            - --scope
            - --collect
            - --description=ranksnap agent and keepers
            - {{ $folder }}/current/bin/agent-on-node
          envFrom:
            - secretRef: {name: {{ quote .Values.secrets.shared }}, optional: true}
          env:
            {{- include "ranksnap.sharedEnv" (list . (print $folder "/temporal")) | nindent 12 }}
            - {name: RANKSNAP_HOME, value: {{ $folder }}}
            - {name: RANKSNAP_NODE_CACHE_GIB, value: {{ quote .Values.agent.cacheGiB }}}
            - name: RANKSNAP_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: RANKSNAP_NODE_ADDRESS
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
          # So that a rollout goes on to the next node only once this agent listens.
          startupProbe:
            exec: {command: [grep, -q, ' 00010000 .*/agent\.sock$', /proc/net/unix]}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 900
        - name: sweep
          {{- include "ranksnap.image" . | nindent 10 }}
          securityContext: {runAsUser: 0, runAsGroup: 0, privileged: true}
          command: [/opt/ranksnap/tools/bin/tini, -s, -g, --, /opt/ranksnap/bin/sweep-releases, /host, {{ .Values.agent.sweepSeconds | default 300 | quote }}]
          volumeMounts:
            - {name: host, mountPath: /host}
      volumes:
        - name: host
          hostPath: {path: {{ $folder }}, type: DirectoryOrCreate}
        {{- with .Values.encryptionSecret }}
        - {name: encryption, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.temporal.tlsSecret }}
        - {name: temporal, secret: {secretName: {{ quote . }}}}
        {{- end }}
