{{- range $component := list "agent" "operator" }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "weightsync.metadata" (list $ $component) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: weightsync-{{ $component }}
  labels: {{- include "weightsync.labels" (list $ $component) | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: weightsync-{{ $component }}}
subjects:
  - {kind: ServiceAccount, name: weightsync-{{ $component }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: weightsync-agent
  labels: {{- include "weightsync.labels" (list $ "agent") | nindent 4 }}
rules:
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: weightsync-operator
  labels: {{- include "weightsync.labels" (list $ "operator") | nindent 4 }}
rules:
  - {apiGroups: [weightsync.io], resources: [weightsyncs], verbs: [list, watch]}
  - {apiGroups: [weightsync.io], resources: [weightsyncs/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  # For the socket's claims. The policy weightsync-operator in guards.yaml keeps it to those.
  - {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, create, patch, delete]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [create]}
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    resourceNames: [weightsync-socket]
    verbs: [list, watch, delete]
{{- $reading := list "get" "list" "watch" }}
{{- range $role, $verbs := dict "view" $reading "edit" (concat $reading (list "create" "update" "patch" "delete" "deletecollection")) }}
---
# Kubernetes passes view's rights on to edit, and edit's to admin.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: weightsync-{{ $role }}
  labels:
    {{- include "weightsync.labels" (list $ "rbac") | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - {apiGroups: [weightsync.io], resources: [weightsyncs], verbs: {{ toJson $verbs }}}
  - {apiGroups: [weightsync.io], resources: [weightsyncs/status], verbs: [get]}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "weightsync.metadata" (list $ "operator") | nindent 2 }}
rules:
  # RBAC cannot limit `create` to a name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [weightsync-operator]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "weightsync.metadata" (list $ "operator") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: weightsync-operator}
subjects:
  - {kind: ServiceAccount, name: weightsync-operator, namespace: {{ quote .Release.Namespace }}}
