{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: weightsync-dashboard
  namespace: {{ $monitoring.dashboard.namespace | default .Release.Namespace | quote }}
  labels:
    {{- merge (include "weightsync.labels" (list $ "dashboard") | fromYaml) ($monitoring.dashboard.labels | default dict) | toYaml | nindent 4 }}
data:
  weightsync.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}

{{- if $monitoring.alerts.enabled }}
{{- $group := first (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $overrides := $monitoring.alerts.overrides | default dict }}
{{- $rules := list }}
{{- $names := list }}
{{- range $rule := $group.rules }}
{{- $names = append $names $rule.alert }}
{{- $anchor := splitList "#" $rule.annotations.runbook_url | last }}
{{- $_ := set $rule.annotations "runbook_url" (printf "%s#%s" $monitoring.alerts.runbookUrl $anchor) }}
{{- if not (has $rule.alert ($monitoring.alerts.disabled | default list)) }}
{{- $rules = append $rules (mergeOverwrite $rule (get $overrides $rule.alert | default dict)) }}
{{- end }}
{{- end }}
{{- range concat (keys $overrides) ($monitoring.alerts.disabled | default list) }}
{{- if not (has . $names) }}
{{- fail (printf "monitoring.alerts names %q, and the alerts are %s." . (join ", " $names)) }}
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: weightsync
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "weightsync.labels" (list $ "alerts") | fromYaml) ($monitoring.labels | default dict) | toYaml | nindent 4 }}
spec:
  groups:
    - name: {{ $group.name }}
      rules: {{- toYaml $rules | nindent 8 }}
{{- end }}

{{- if $monitoring.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: weightsync
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "weightsync.labels" (list $ "monitor") | fromYaml) ($monitoring.labels | default dict) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: weightsync
  podMetricsEndpoints:
    - port: metrics
      interval: {{ $monitoring.podMonitor.interval | quote }}
      relabelings:
        # An agent's pod changes its name and address at each upgrade, and its node does not.
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component, __meta_kubernetes_pod_node_name]
          regex: agent;(.+)
          targetLabel: instance
{{- end }}
