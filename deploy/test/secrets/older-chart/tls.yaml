{{- $name := include "watchd.name" . }}
{{- $names := include "watchd.certificateNames" . | fromJsonArray }}
{{- if and .Values.tls.existingSecret .Values.tls.issuerRef }}
{{- fail "set only one of tls.existingSecret and tls.issuerRef" }}
{{- else if .Values.tls.issuerRef }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "watchd.metadata" (list . "") | nindent 2 }}
spec:
  secretName: {{ include "watchd.tlsSecret" . }}
  issuerRef: {{- toYaml .Values.tls.issuerRef | nindent 4 }}
  commonName: {{ $name }}
  dnsNames: {{- toYaml $names | nindent 4 }}
  usages: [digital signature, server auth, client auth]
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
{{- else if not .Values.tls.existingSecret }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace (printf "%s-tls" $name) }}
{{- $keptCa := lookup "v1" "Secret" .Release.Namespace (printf "%s-ca" $name) }}

{{- $ca := "" }}
{{- if $keptCa }}
  {{- $ca = buildCustomCert (get $keptCa.data "tls.crt") (get $keptCa.data "tls.key") }}
{{- else if $kept }}
  {{- fail (printf "the Secret %s-ca is gone, and a new CA would lock every client out. Restore it, or delete %s-tls too if that is what you want" $name $name) }}
{{- else }}
  {{- $ca = genCAWithKey (printf "%s CA" $name) 7300 (genPrivateKey "ecdsa") }}
{{- end }}

{{- /* The certificate is kept while it is young, and would be made from the same inputs. */}}
{{- $days := int .Values.tls.validityDays }}
{{- $inputs := list $names $days $ca.Cert | toJson | sha256sum }}
{{- $now := now | unixEpoch | int64 }}
{{- $renewAfter := dig "metadata" "annotations" "watchd/renew-after" "0" $kept | int64 }}
{{- $data := $kept.data }}
{{- if or (ge $now $renewAfter) (ne $inputs (dig "metadata" "annotations" "watchd/inputs" "" $kept)) }}
  {{- $member := genSignedCertWithKey $name nil $names $days $ca (genPrivateKey "ecdsa") }}
  {{- $data = dict "tls.crt" (b64enc $member.Cert) "tls.key" (b64enc $member.Key) "ca.crt" (b64enc $ca.Cert) }}
  {{- $renewAfter = add $now (mul $days 43200) }}
{{- end }}
# No pod mounts this one.
apiVersion: v1
kind: Secret
metadata: {{- include "watchd.metadata" (list . "ca") | nindent 2 }}
type: kubernetes.io/tls
data:
  tls.crt: {{ b64enc $ca.Cert }}
  tls.key: {{ b64enc $ca.Key }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "watchd.metadata" (list . "tls") | nindent 2 }}
  annotations:
    watchd/inputs: {{ quote $inputs }}
    watchd/renew-after: {{ quote $renewAfter }}
type: kubernetes.io/tls
data: {{- toYaml $data | nindent 2 }}
{{- end }}
