{{/* Takes (list $ pool's-name its-own-copy-of-the-agent's-values expressions-that-its-nodes-match). */}}
{{- define "weightsync.daemonSet" -}}
{{- $root := index . 0 }}
{{- $pool := index . 1 }}
{{- $agent := index . 2 }}
{{- $selector := include "weightsync.selector" "agent" }}
{{- with $pool }}
{{- $selector = printf "%s\nweightsync.io/pool: %q" $selector . }}
{{- end }}
{{- with index . 3 }}
{{- $affinity := $agent.affinity | default dict }}
{{- $key := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $terms := dig "nodeAffinity" $key "nodeSelectorTerms" (list dict) $affinity }}
{{- $expressions := . }}
{{- range $terms }}
{{- $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $expressions) }}
{{- end }}
{{- $_ := set $agent "affinity" (mergeOverwrite $affinity (dict "nodeAffinity" (dict $key (dict "nodeSelectorTerms" $terms)))) }}
{{- end }}
{{- /* Only this class keeps both the kubelet and the kernel from choosing the agent when memory runs out. */}}
{{- $_ := set $agent "priorityClassName" ($agent.priorityClassName | default "system-node-critical") }}
{{- $memoryLimit := include "weightsync.memoryLimit" $agent }}
{{- $annotations := deepCopy ($agent.podAnnotations | default dict) }}
{{- with $agent.rdma.networks }}
{{- $_ := set $annotations "k8s.v1.cni.cncf.io/networks" (join "," .) }}
{{- end }}
{{- $resources := deepCopy ($agent.resources | default dict) }}
{{- with $agent.rdma.resources }}
{{- $resources = merge $resources (dict "limits" .) }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: weightsync-agent{{ with $pool }}-{{ . }}{{ end }}
  namespace: {{ quote $root.Release.Namespace }}
  labels: {{- include "weightsync.labels" (list $root "agent") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- $selector | nindent 6 }}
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
        {{- $selector | nindent 8 }}
        {{- with $agent.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with $annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: weightsync-agent
      {{- include "weightsync.placement" (list $root $agent) | nindent 6 }}
      {{- if $agent.hostNetwork }}
      hostNetwork: true
      {{- end }}
      securityContext:
        # The kubelet creates the two host folders for root alone.
        runAsUser: 0
        runAsGroup: 0
        seccompProfile: {type: RuntimeDefault}
        {{- with $agent.seLinuxOptions }}
        seLinuxOptions: {{- toYaml . | nindent 10 }}
        {{- end }}
      containers:
        - name: agent
          {{- include "weightsync.image" $root | nindent 10 }}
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
            - --log-level={{ $root.Values.logLevel }}
            {{- $deviceMemory := include "weightsync.bytes" $agent.gpu.memoryLimit }}
            {{- if lt (int64 $deviceMemory) 67108864 }}
            {{- fail "agent.gpu.memoryLimit must be at least 64Mi" }}
            {{- end }}
            - --device-memory-limit={{ $deviceMemory }}
            {{- with $memoryLimit }}
            - --memory-limit={{ . }}
            {{- else }}
            - --node-allocatable=$(NODE_ALLOCATABLE)
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- if not $memoryLimit }}
            # For a container with no limit, this is all that the kubelet lets pods use.
            - name: NODE_ALLOCATABLE
              valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: "1"}}
            {{- end }}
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
            - {name: shm, mountPath: /dev/shm}
            {{- with $agent.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: socket
          hostPath: {path: {{ quote $agent.socketDir }}, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: {{ quote $agent.stateDir }}, type: DirectoryOrCreate}
        - name: tls
          secret: {secretName: {{ include "weightsync.tlsSecret" (list $root "agent") | quote }}}
        # A runtime's own 64 MiB hold one NCCL communicator.
        - name: shm
          emptyDir: {medium: Memory}
        {{- with $agent.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
