{{- $operator := .Values.operator }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "weightsync.metadata" (list $ "operator") | nindent 2 }}
spec:
  replicas: {{ int $operator.replicas }}
  selector:
    matchLabels: {{- include "weightsync.selector" "operator" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "weightsync.selector" "operator" | nindent 8 }}
        {{- with $operator.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with $operator.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: weightsync-operator
      {{- include "weightsync.placement" (list $ $operator) | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "weightsync.selector" "operator" | nindent 14 }}
      {{- include "weightsync.restrictedPod" . | nindent 6 }}
      containers:
        - name: operator
          {{- include "weightsync.image" . | nindent 10 }}
          command: [weightsync-operator]
          args:
            - --namespace={{ .Release.Namespace }}
            - --identity=$(POD_NAME)
            - --lease=weightsync-operator
            - --lease-seconds={{ int $operator.leaseSeconds }}
            - --agent-selector={{ include "weightsync.selector" "agent" | replace ": " "=" | replace "\n" "," }}
            - --agent-port={{ int .Values.agent.port }}
            - --socket-dir={{ .Values.agent.socketDir }}
            {{- with .Values.clientNamespaces }}
            - --client-namespaces={{ join "," . }}
            {{- end }}
            - --tls-dir=/etc/weightsync/tls
            - --service-account-dir=/var/run/secrets/kubernetes.io/serviceaccount
            - --metrics-listen=[$(POD_IP)]:{{ int $operator.metricsPort }}
            - --log-level={{ .Values.logLevel }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: metrics, containerPort: {{ int $operator.metricsPort }}}
          {{- include "weightsync.probes" . | nindent 10 }}
          resources: {{- toYaml ($operator.resources | default dict) | nindent 12 }}
          {{- include "weightsync.restrictedContainer" . | nindent 10 }}
          volumeMounts:
            - {name: tls, mountPath: /etc/weightsync/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: {{ include "weightsync.tlsSecret" (list $ "operator") | quote }}}
