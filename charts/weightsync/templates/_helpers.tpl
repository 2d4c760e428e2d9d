{{/* Names are fixed, so that Helm refuses a second release: its operator would configure the same pods. */}}

{{- define "weightsync.selector" -}}
app.kubernetes.io/name: weightsync
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "weightsync.labels" -}}
{{- $root := first . -}}
{{ include "weightsync.selector" (last .) }}
app.kubernetes.io/instance: {{ $root.Release.Name | quote }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "weightsync.metadata" -}}
name: weightsync-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "weightsync.labels" . | nindent 2 }}
{{- end }}

{{- define "weightsync.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Takes (list $ component's-values). The part of a pod's spec that both components have. */}}
{{- define "weightsync.placement" -}}
{{- $root := first . -}}
{{- $values := last . -}}
enableServiceLinks: false
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $key := list "priorityClassName" "runtimeClassName" "nodeSelector" "affinity" "tolerations" }}
{{- with get $values $key }}
{{ $key }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{/* Those of a pod that runs the operator's program, and of its container. */}}
{{- define "weightsync.restrictedPod" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- end }}
{{- define "weightsync.restrictedContainer" -}}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* A busy node can hold a probe up, and a restart costs an agent every weight that it holds. */}}
{{- define "weightsync.probes" -}}
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 2
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "weightsync.tlsSecret" -}}
{{- $tls := (first .).Values.tls -}}
{{- $origin := ternary "issued" "generated" (dig "certManager" "enabled" false $tls) -}}
{{ get $tls (printf "%sSecret" (last .)) | default (printf "weightsync-%s-%s" (last .) $origin) }}
{{- end }}

{{/* A quantity that the schema has accepted as memory, in bytes. */}}
{{- define "weightsync.bytes" -}}
{{- if kindIs "string" . -}}
{{- $units := dict "" 1 "k" 1000 "M" 1000000 "G" 1000000000 "T" 1000000000000 -}}
{{- $units = merge $units (dict "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776) -}}
{{ mulf (regexFind "^[0-9.]+" .) (get $units (regexFind "[A-Za-z]*$" .)) | int64 }}
{{- else -}}
{{ int64 . }}
{{- end -}}
{{- end }}

{{/* Takes the agent's values. Empty when its container has no memory limit. */}}
{{- define "weightsync.memoryLimit" -}}
{{- with dig "resources" "limits" "memory" "" . -}}
{{- $headroom := $.memoryHeadroom -}}
{{- $left := sub (include "weightsync.bytes" .) (include "weightsync.bytes" $headroom) -}}
{{- if le $left 0 -}}
{{- $whose := ternary (print "in the pool of " $.nodeLabel ", ") "agent." (hasKey $ "nodeLabel") -}}
{{- fail (printf "%sresources.limits.memory (%v) leaves nothing for weights after agent.memoryHeadroom (%v). Raise the limit." $whose . $headroom) -}}
{{- end -}}
{{ $left }}
{{- end -}}
{{- end }}

{{/* The version in which the cluster serves MutatingAdmissionPolicy. Empty if it does not, or is not to use it. */}}
{{- define "weightsync.injectionVersion" -}}
{{- $served := "" -}}
{{- range list "admissionregistration.k8s.io/v1beta1" "admissionregistration.k8s.io/v1" -}}
{{- if $.Capabilities.APIVersions.Has (printf "%s/MutatingAdmissionPolicy" .) }}{{ $served = . }}{{ end -}}
{{- end -}}
{{- if ne (toString .Values.injectPods) "false" }}{{ $served }}{{ end -}}
{{- end }}
