{{- $tls := .Values.tls }}
{{- if ne (empty $tls.agentSecret) (empty $tls.operatorSecret) }}
{{- fail "Only one of tls.agentSecret and tls.operatorSecret is set. They need one authority, so set both or neither." }}
{{- end }}
{{- if and $tls.agentSecret (eq $tls.agentSecret $tls.operatorSecret) }}
{{- fail "tls.agentSecret and tls.operatorSecret are the same, so any agent could act as the operator. Use two Secrets." }}
{{- end }}
{{- $certManager := dig "certManager" "enabled" false $tls }}
{{- if and $tls.agentSecret $certManager }}
{{- fail "tls.certManager.enabled issues its own Secrets. Unset it, or tls.agentSecret and tls.operatorSecret." }}
{{- end }}

{{- if $certManager }}
{{- include "weightsync.certManager" . }}
{{- else if $tls.agentSecret }}
{{- else if not (lookup "v1" "Namespace" "" "kube-system") }}
{{- /* With no cluster to look in, as under Argo CD, each render would bring a new authority. */}}
{{- include "weightsync.secretsHook" . }}
{{- else }}
{{- $data := dict }}
{{- range $component := list "agent" "operator" }}
{{- with lookup "v1" "Secret" $.Release.Namespace (include "weightsync.tlsSecret" (list $ $component)) }}
{{- $_ := set $data $component .data }}
{{- end }}
{{- end }}

{{- /* The authority's key is not kept, so losing either Secret replaces both. */}}
{{- if ne (len $data) 2 }}
{{- $days := 3650 }}
{{- $authority := genCA "weightsync" $days }}
{{- range $component := list "agent" "operator" }}
{{- $name := printf "weightsync-%s" $component }}
{{- $pair := genSignedCert $name nil (list $name) $days $authority }}
{{- $files := dict "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) "ca.crt" (b64enc $authority.Cert) }}
{{- $_ := set $data $component $files }}
{{- end }}
{{- end }}

{{- range $component, $files := $data }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "weightsync.tlsSecret" (list $ $component) }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "weightsync.labels" (list $ $component) | nindent 4 }}
type: kubernetes.io/tls
data: {{- toYaml $files | nindent 2 }}
{{- end }}
{{- end }}
