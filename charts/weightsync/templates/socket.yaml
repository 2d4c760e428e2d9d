{{- /* Pod Security `restricted` forbids hostPath, and admits a claim that is bound to one. */}}
{{- $namespaces := .Values.clientNamespaces | default list }}
{{- /* One that has left the list and has the label keeps what it had, as its pods may be running. */}}
{{- range (lookup "v1" "Namespace" "" "").items }}
{{- if eq (dig "metadata" "labels" "weightsync.io/client" "" .) "true" }}
{{- $present := lookup "v1" "PersistentVolume" "" (printf "weightsync-socket-%s" .metadata.name) }}
{{- if eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $present) $.Release.Name }}
{{- $namespaces = append $namespaces .metadata.name }}
{{- end }}
{{- end }}
{{- end }}
{{- range $namespace := uniq $namespaces }}
{{- /* The operator makes the same two objects for a labelled namespace, and Helm would refuse to adopt them. */}}
{{- $present := lookup "v1" "PersistentVolume" "" (printf "weightsync-socket-%s" $namespace) }}
{{- if not (dig "metadata" "labels" "weightsync.io/provisioned" "" $present) }}
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: weightsync-socket-{{ $namespace }}
  labels: {{- include "weightsync.labels" (list $ "socket") | nindent 4 }}
spec:
  capacity: {storage: 1Mi}
  accessModes: [ReadOnlyMany]
  persistentVolumeReclaimPolicy: Retain
  claimRef: {name: weightsync-socket, namespace: {{ quote $namespace }}}
  hostPath: {path: {{ quote $.Values.agent.socketDir }}, type: DirectoryOrCreate}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: weightsync-socket
  namespace: {{ quote $namespace }}
  labels: {{- include "weightsync.labels" (list $ "socket") | nindent 4 }}
spec:
  accessModes: [ReadOnlyMany]
  storageClassName: ""
  volumeName: weightsync-socket-{{ $namespace }}
  resources:
    requests: {storage: 1Mi}
{{- end }}
{{- end }}
