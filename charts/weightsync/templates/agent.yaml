{{- $agent := .Values.agent }}
{{- if eq (int $agent.port) (int $agent.metricsPort) }}
{{- fail "agent.port and agent.metricsPort are the same. Change one." }}
{{- end }}
{{- $annotations := deepCopy ($agent.podAnnotations | default dict) }}
{{- with $agent.rdma.networks }}
{{- $_ := set $annotations "k8s.v1.cni.cncf.io/networks" (join "," .) }}
{{- end }}
{{- $resources := deepCopy ($agent.resources | default dict) }}
{{- with $agent.rdma.resources }}
{{- $resources = merge $resources (dict "limits" .) }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "weightsync.metadata" (list $ "agent") | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "weightsync.selector" "agent" | nindent 6 }}
  # No surge: a node's socket has one owner.
  updateStrategy:
    type: {{ $agent.updateStrategy.type }}
    {{- if eq $agent.updateStrategy.type "RollingUpdate" }}
    rollingUpdate:
      maxUnavailable: {{ toJson $agent.updateStrategy.maxUnavailable }}
    {{- end }}
  template:
    metadata:
      # Without the chart's version, so that an upgrade which keeps the image restarts no agent.
      labels:
        {{- include "weightsync.selector" "agent" | nindent 8 }}
        {{- with $agent.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with $annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "weightsync.placement" (list $ "agent") | nindent 6 }}
      {{- if $agent.hostNetwork }}
      hostNetwork: true
      {{- end }}
      securityContext:
        # The kubelet creates the two host folders for root alone.
        runAsUser: 0
        runAsGroup: 0
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agent
          {{- include "weightsync.image" . | nindent 10 }}
          command: [weightsync-agent]
          args:
            - --socket=/run/weightsync/agent.sock
            - --socket-mode=0666
            - --state-dir=/var/lib/weightsync
            - --tls-dir=/etc/weightsync/tls
            {{- if $agent.trustedFabric }}
            - --trusted-fabric
            {{- end }}
            {{- with $agent.interfaces }}
            - {{ printf "--interfaces=%s" (join "," .) | quote }}
            {{- end }}
            - --tcp-connections={{ int ($agent.tcpConnections | default 4) }}
            - --service-account-dir=/var/run/secrets/kubernetes.io/serviceaccount
            - --node-name=$(NODE_NAME)
            - --listen=[$(POD_IP)]:{{ int $agent.port }}
            - --metrics-listen=[$(POD_IP)]:{{ int $agent.metricsPort }}
            - --log-level={{ .Values.logLevel }}
            {{- $deviceMemory := include "weightsync.bytes" $agent.gpu.memoryLimit }}
            {{- if lt (int64 $deviceMemory) 67108864 }}
            {{- fail "agent.gpu.memoryLimit must be at least 64Mi" }}
            {{- end }}
            - --device-memory-limit={{ $deviceMemory }}
            {{- with include "weightsync.memoryLimit" . }}
            - --memory-limit={{ . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- with $agent.gpu.visibleDevices }}
            - name: NVIDIA_VISIBLE_DEVICES
              value: {{ quote . }}
            - name: NVIDIA_DRIVER_CAPABILITIES
              value: {{ quote $agent.gpu.driverCapabilities }}
            {{- end }}
            {{- with $agent.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: peers, containerPort: {{ int $agent.port }}}
            - {name: metrics, containerPort: {{ int $agent.metricsPort }}}
          {{- include "weightsync.probes" . | nindent 10 }}
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if $agent.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              {{- if $agent.rdma.lockMemory }}
              add: [IPC_LOCK]
              {{- end }}
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: socket, mountPath: /run/weightsync}
            - {name: state, mountPath: /var/lib/weightsync}
            - {name: tls, mountPath: /etc/weightsync/tls, readOnly: true}
      volumes:
        - name: socket
          hostPath: {path: {{ quote $agent.socketDir }}, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: {{ quote $agent.stateDir }}, type: DirectoryOrCreate}
        - name: tls
          secret: {secretName: {{ include "weightsync.tlsSecret" (list $ "agent") | quote }}}
