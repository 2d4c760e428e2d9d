{{- with $version := include "weightsync.injectionVersion" . }}
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: weightsync-inject
  labels: {{- include "weightsync.labels" (list $ "injection") | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: "*"}
    objectSelector:
      matchExpressions:
        - {key: weightsync.io/sync, operator: Exists}
    namespaceSelector: {}
    matchPolicy: Equivalent
  failurePolicy: Fail
  # So that a sidecar which a webhook adds later gets no token.
  reinvocationPolicy: Never
  # Whatever a pod has of its own stays as it is. These are JSON patches, because an apply configuration would refuse a
  # pod that repeats a variable or a port, which Kubernetes allows.
  mutations:
    {{- /* Under some kubelets a pod with two volumes of one claim never starts, so its own is used. */}}
    {{- $own := "object.spec.?volumes.orValue([]).filter(v, v.?persistentVolumeClaim.claimName.orValue('') == 'weightsync-socket')" }}
    {{- $socket := printf "(%s.map(v, v.name) + ['weightsync-socket'])[0]" $own }}
    {{- $mounts := dict "/run/weightsync" $socket "/var/run/secrets/weightsync.io" "'weightsync-token'" }}
    {{- range $kind := list "initContainers" "containers" }}
    {{- $each := printf "object.spec.?%s.orValue([]).transformList" $kind }}
    {{- $path := printf "'/spec/%s/' + string(i)" $kind }}
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          {{ $each }}(i, c, !has(c.env), JSONPatch{op: 'add', path: {{ $path }} + '/env', value: []}) +
          {{ $each }}(i, c, !has(c.volumeMounts), JSONPatch{op: 'add', path: {{ $path }} + '/volumeMounts', value: []}) +
          {{- range $folder, $name := $mounts }}
          {{ $each }}(i, c, !c.?volumeMounts.orValue([]).exists(m, m.mountPath in ['{{ $folder }}', '{{ $folder }}/']), JSONPatch{
            op: 'add', path: {{ $path }} + '/volumeMounts/-',
            value: Object.spec.containers.volumeMounts{name: {{ $name }}, mountPath: '{{ $folder }}', readOnly: true}
          }) +
          {{- end }}
          {{ $each }}(i, c, !c.?env.orValue([]).exists(v, v.name == 'WEIGHTSYNC_SYNC'), JSONPatch{
            op: 'add', path: {{ $path }} + '/env/0',
            value: Object.spec.containers.env{name: 'WEIGHTSYNC_SYNC', value: object.metadata.labels['weightsync.io/sync']}
          })
    {{- end }}
    {{- $claim := "Object.spec.volumes.persistentVolumeClaim{claimName: 'weightsync-socket', readOnly: true}" }}
    {{- $token := "Object.spec.volumes.projected.sources.serviceAccountToken{audience: 'weightsync', path: 'token'}" }}
    {{- $projected := printf "Object.spec.volumes.projected{sources: [Object.spec.volumes.projected.sources{serviceAccountToken: %s}]}" $token }}
    {{- range $name, $source := dict "weightsync-socket" (print "persistentVolumeClaim: " $claim) "weightsync-token" (print "projected: " $projected) }}
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          object.spec.?volumes.orValue([]).exists(v, v.name == '{{ $name }}') ||
          !(object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([]))
            .exists(c, c.volumeMounts.exists(m, m.name == '{{ $name }}')) ? [] :
          (has(object.spec.volumes) ? [] : [JSONPatch{op: 'add', path: '/spec/volumes', value: []}]) +
          [JSONPatch{op: 'add', path: '/spec/volumes/-', value: Object.spec.volumes{name: '{{ $name }}', {{ $source }}}}]
    {{- end }}
---
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: weightsync-inject
  labels: {{- include "weightsync.labels" (list $ "injection") | nindent 4 }}
spec:
  policyName: weightsync-inject
{{- end }}
