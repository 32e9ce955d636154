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
{{- end }}
