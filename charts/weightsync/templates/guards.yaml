# Every pod of a node shares the folder behind the claim. One that could write there could put its own socket in the
# agent's place.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: weightsync-socket
  labels: {{- include "weightsync.labels" (list $ "socket") | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: "*"}
    objectSelector: {}
    namespaceSelector: {}
    matchPolicy: Equivalent
  failurePolicy: Fail
  variables:
    - name: volumes
      expression: object.spec.?volumes.orValue([])
    - name: sockets
      expression: variables.volumes.filter(v, v.?persistentVolumeClaim.claimName.orValue('') == 'weightsync-socket')
  validations:
    - expression: variables.sockets.all(v, v.persistentVolumeClaim.?readOnly.orValue(false))
      message: "the claim weightsync-socket may only be read. Set readOnly: true beside its claimName."
      reason: Forbidden
    # The kubelet makes a subPath that is missing, even in a volume that is read-only.
    - expression: >-
        variables.sockets.all(v, (object.spec.containers + object.spec.?initContainers.orValue([])).all(c,
          c.?volumeMounts.orValue([]).all(m, m.name != v.name || !(has(m.subPath) || has(m.subPathExpr)))))
      message: the claim weightsync-socket must be mounted whole, with no subPath.
      reason: Forbidden
    # An ephemeral volume's claim is named after its pod and itself, and is writable.
    - expression: object.metadata.name != 'weightsync' || !variables.volumes.exists(v, v.name == 'socket' && has(v.ephemeral))
      message: this ephemeral volume would take the name of the claim weightsync-socket. Rename it.
      reason: Forbidden
---
# RBAC cannot limit what a volume points at, and any other host path would make the operator root on every node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: weightsync-operator
  labels: {{- include "weightsync.labels" (list $ "operator") | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [persistentvolumes, persistentvolumeclaims]
        operations: [CREATE, UPDATE, DELETE]
        scope: "*"
    objectSelector: {}
    namespaceSelector: {}
    matchPolicy: Equivalent
  failurePolicy: Fail
  matchConditions:
    - name: operator
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:weightsync-operator'
  validations:
    - expression: >-
        [dyn(object), dyn(oldObject)].all(o, o == null || (request.resource.resource == 'persistentvolumes' ?
          o.spec.?hostPath.path.orValue('') == '{{ .Values.agent.socketDir }}' &&
            o.spec.?claimRef.name.orValue('') == 'weightsync-socket' &&
            o.metadata.name == 'weightsync-socket-' + o.spec.claimRef['namespace'] :
          o.metadata.name == 'weightsync-socket' &&
            o.spec.?volumeName.orValue('') == 'weightsync-socket-' + o.metadata['namespace']))
      message: the WeightSync operator may touch only the socket's volumes and claims.
      reason: Forbidden
{{- range list "socket" "operator" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: weightsync-{{ . }}
  labels: {{- include "weightsync.labels" (list $ .) | nindent 4 }}
spec:
  policyName: weightsync-{{ . }}
  validationActions: [Deny]
{{- end }}
