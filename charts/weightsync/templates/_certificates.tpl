{{- define "weightsync.certManager" }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "weightsync.metadata" (list $ "self-signed") | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "weightsync.metadata" (list $ "authority") | nindent 2 }}
spec:
  isCA: true
  commonName: weightsync
  secretName: weightsync-authority
  duration: 87600h
  # A new key would reach the two Secrets at different times, and each side would refuse the other meanwhile.
  privateKey: {algorithm: ECDSA, rotationPolicy: Never}
  issuerRef: {name: weightsync-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "weightsync.metadata" (list $ "authority") | nindent 2 }}
spec:
  ca: {secretName: weightsync-authority}
{{- range $component := list "agent" "operator" }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "weightsync.metadata" (list $ $component) | nindent 2 }}
spec:
  commonName: weightsync-{{ $component }}
  dnsNames: [weightsync-{{ $component }}]
  usages: [digital signature, client auth{{ if eq $component "agent" }}, server auth{{ end }}]
  secretName: {{ include "weightsync.tlsSecret" (list $ $component) }}
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  issuerRef: {name: weightsync-authority}
{{- end }}
{{- end }}

{{/* Takes (list $ weight). */}}
{{- define "weightsync.hookMetadata" -}}
{{ include "weightsync.metadata" (list (first .) "secrets") }}
annotations:
  helm.sh/hook: pre-install,pre-upgrade
  helm.sh/hook-weight: {{ quote (last .) }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- define "weightsync.secretsHook" }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "weightsync.hookMetadata" (list $ -1) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "weightsync.hookMetadata" (list $ -1) | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [weightsync-agent-generated, weightsync-operator-generated]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "weightsync.hookMetadata" (list $ -1) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: weightsync-secrets}
subjects:
  - {kind: ServiceAccount, name: weightsync-secrets, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "weightsync.hookMetadata" (list $ 0) | nindent 2 }}
spec:
  # For tools that know no hooks. They could not apply a Job that has changed over the old one.
  ttlSecondsAfterFinished: 300
  template:
    metadata:
      labels: {{- merge (dict) (.Values.operator.podLabels | default dict) (dict "app.kubernetes.io/component" "secrets") | toYaml | nindent 8 }}
      {{- with .Values.operator.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      restartPolicy: OnFailure
      serviceAccountName: weightsync-secrets
      {{- include "weightsync.placement" (list $ .Values.operator) | nindent 6 }}
      {{- include "weightsync.restrictedPod" . | nindent 6 }}
      containers:
        - name: generate
          {{- include "weightsync.image" . | nindent 10 }}
          command: [weightsync-operator]
          args:
            - --namespace={{ .Release.Namespace }}
            - --service-account-dir=/var/run/secrets/kubernetes.io/serviceaccount
            - generate-secrets
          resources: {{- toYaml (.Values.operator.resources | default dict) | nindent 12 }}
          {{- include "weightsync.restrictedContainer" . | nindent 10 }}
{{- end }}
