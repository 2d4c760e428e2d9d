{{- if eq (int .Values.agent.port) (int .Values.agent.metricsPort) }}
{{- fail "agent.port and agent.metricsPort are the same. Change one." }}
{{- end }}

{{- /* A node belongs to the first pool, by name, whose label it has. The plain DaemonSet takes the rest. */}}
{{- $elsewhere := list }}
{{- range $name, $pool := .Values.agent.pools }}
{{- $inside := dict "key" $pool.nodeLabel "operator" "Exists" }}
{{- $outside := dict "key" $pool.nodeLabel "operator" "DoesNotExist" }}
{{- with $pool.nodeLabelValues }}
{{- $inside = dict "key" $pool.nodeLabel "operator" "In" "values" . }}
{{- $outside = dict "key" $pool.nodeLabel "operator" "NotIn" "values" . }}
{{- end }}
{{- $agent := mergeOverwrite (deepCopy $.Values.agent) (deepCopy $pool) }}
{{- range $list, $key := dict "env" "name" "volumes" "name" "volumeMounts" "mountPath" }}
{{- $own := get $pool $list | default list }}
{{- $replaced := dict }}
{{- range $own }}{{ $_ := set $replaced (get . $key) true }}{{ end }}
{{- $kept := list }}
{{- range get $.Values.agent $list | default list }}
{{- if not (hasKey $replaced (get . $key)) }}{{ $kept = append $kept . }}{{ end }}
{{- end }}
{{- $_ := set $agent $list (concat $kept $own) }}
{{- end }}
---
{{ include "weightsync.daemonSet" (list $ $name $agent (append $elsewhere $inside)) }}
{{- $elsewhere = append $elsewhere $outside }}
{{- end }}
---
{{ include "weightsync.daemonSet" (list $ "" (deepCopy .Values.agent) $elsewhere) }}

{{- if not .Values.agent.priorityClassName }}
---
# GKE admits that priority only in a namespace that has a quota for it.
apiVersion: v1
kind: ResourceQuota
metadata: {{- include "weightsync.metadata" (list $ "agent") | nindent 2 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical]}
{{- end }}
