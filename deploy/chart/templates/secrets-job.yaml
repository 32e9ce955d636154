{{- /*
No manifest holds a secret, since `helm template` cannot see the last one and would draw another.
This Job makes them in the cluster. Its rights last only while it runs.
*/}}
{{- $spec := include "watchd.secretsSpec" . }}
{{- $wanted := fromJson $spec }}
{{- $name := include "watchd.name" . }}
{{- $secrets := list }}
{{- if $wanted.certificate }}
  {{- $secrets = list (printf "%s-ca" $name) (printf "%s-tls" $name) }}
{{- end }}
{{- if hasKey $wanted "tokens" }}
  {{- $secrets = append $secrets (printf "%s-tokens" $name) }}
  {{- range $token, $grants := $wanted.tokens }}
    {{- if not $grants.sha256 }}{{ $secrets = append $secrets (printf "%s-token-%s" $name $token) }}{{ end }}
  {{- end }}
{{- end }}

{{- define "watchd.hookMetadata" }}
{{- include "watchd.metadata" (list (first .) "secrets") }}
annotations:
  helm.sh/hook: pre-install,pre-upgrade,pre-rollback
  helm.sh/hook-weight: {{ last . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- if $secrets }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "watchd.hookMetadata" (list . 0) | nindent 2 }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "watchd.hookMetadata" (list . 0) | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: {{ toJson $secrets }}
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "watchd.hookMetadata" (list . 1) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-secrets}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-secrets, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "watchd.hookMetadata" (list . 0) | nindent 2 }}
data:
  spec.json: |
    {{ $spec }}
  # Every command checks its whole file, so a bad setting stops the Job, and reaches no member.
  watchd.toml: |
    {{- range list "coordinator" "node" }}
    [{{ . }}]
    {{- include "watchd.settings" (list $ .) | trim | nindent 4 }}
    {{- end }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "watchd.hookMetadata" (list . 2) | nindent 2 }}
spec:
  backoffLimit: 3
  # For `kubectl apply`, which knows no hooks and runs the Job again only once it is gone.
  ttlSecondsAfterFinished: 120
  template:
    metadata:
      {{- $selector := include "watchd.selector" (list . "secrets") | fromYaml }}
      labels: {{- merge $selector .Values.coordinator.podLabels | toYaml | nindent 8 }}
      annotations:
        # Until it is gone, `kubectl apply` then refuses a change that it would otherwise skip.
        checksum/secrets: {{ sha256sum $spec }}
        # A sidecar would keep the Job from ending.
        sidecar.istio.io/inject: "false"
        linkerd.io/inject: disabled
    spec:
      serviceAccountName: {{ $name }}-secrets
      restartPolicy: Never
      enableServiceLinks: false
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $key, $value := pick .Values.coordinator "nodeSelector" "tolerations" "priorityClassName" }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- with (.Values.coordinator.affinity | default dict).nodeAffinity }}
      affinity: {{- dict "nodeAffinity" . | toYaml | nindent 8 }}
      {{- end }}
      containers:
        - name: secrets
          {{- include "watchd.image" (list . .Values.image) | nindent 10 }}
          args: [chart-secrets, /etc/watchd/spec.json, --config, /etc/watchd/watchd.toml]
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml .Values.coordinator.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: spec, mountPath: /etc/watchd, readOnly: true}
      volumes:
        - name: spec
          configMap: {name: {{ $name }}-secrets}
{{- end }}
