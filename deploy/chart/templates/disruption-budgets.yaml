{{- if .Values.podDisruptionBudget.enabled }}
{{- range list "coordinator" "node" (ternary "authz" "" .Values.authz.enabled) | compact }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "watchd.metadata" (list $ .) | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "watchd.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
