{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "watchd.metadata" (list $ "" .labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "watchd.releaseSelector" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: watchd
      interval: {{ .interval }}
      scheme: https
      authorization:
        credentials:
          name: {{ include "watchd.tokenSecret" (list $ "monitor" .tokenSecret "monitoring.podMonitor.tokenSecret") | quote }}
          key: token
      tlsConfig:
        # Prometheus dials a pod's address, which no certificate names.
        serverName: {{ include "watchd.host" $ }}
        ca:
          secret: {name: {{ include "watchd.tlsSecret" $ | quote }}, key: ca.crt}
    {{- if $.Values.authz.enabled }}
    - port: http
      interval: {{ .interval }}
    {{- end }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.rules }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "watchd.metadata" (list $ "" .labels) | nindent 2 }}
spec: {{- $.Files.Get "files/alerts.yaml" | replace "docs/runbook.md" .runbookUrl | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "watchd.metadata" (list $ "dashboard" .labels) | nindent 2 }}
data:
  watchd.json: | {{- $.Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
