{{- if .Values.authz.enabled }}
{{- $set := list . "authz" }}
{{- $port := include "watchd.port" $set }}
apiVersion: v1
kind: Service
metadata: {{- include "watchd.metadata" $set | nindent 2 }}
spec:
  selector: {{- include "watchd.selector" $set | nindent 4 }}
  ports:
    - {name: http, port: {{ $port }}, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "watchd.metadata" $set | nindent 2 }}
spec:
  replicas: {{ int .Values.authz.replicas }}
  # A newcomer loads its share before an old pod gives up its own.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "watchd.selector" $set | nindent 6 }}
  template:
    metadata:
      labels: {{- include "watchd.podLabels" $set | nindent 8 }}
      {{- with .Values.authz.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "watchd.pod" $set | nindent 6 }}
      terminationGracePeriodSeconds: 60
      containers:
        - name: authz
          {{- include "watchd.image" (list . .Values.authz.image) | nindent 10 }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: AUTHZ_LISTEN, value: {{ include "watchd.listen" $set | quote }}}
            - {name: AUTHZ_ADVERTISE, value: "{{ ternary "[$(POD_IP)]" "$(POD_IP)" .Values.ipv6 }}:{{ $port }}"}
            - {name: WATCHD_ENDPOINT, value: {{ include "watchd.endpoint" . | quote }}}
            - {name: WATCHD_TLS_CA, value: /etc/watchd/ca.crt}
            - {name: WATCHD_TOKEN, value: "file:/etc/watchd/token"}
            {{- with .Values.authz.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ $port }}}
          readinessProbe:
            httpGet: {port: http, path: /readyz}
            periodSeconds: 3
            timeoutSeconds: 3
          # The Service sends requests for a moment after the pod begins to stop.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml .Values.authz.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: watchd, mountPath: /etc/watchd, readOnly: true}
      volumes:
        - name: watchd
          projected:
            sources:
              # Only this key: tls.key would make the pod a member.
              - secret:
                  name: {{ include "watchd.tlsSecret" . | quote }}
                  items: [{key: ca.crt, path: ca.crt}]
              - secret:
                  name: {{ include "watchd.tokenSecret" (list . "authz" .Values.authz.tokenSecret "authz.tokenSecret") | quote }}
                  items: [{key: token, path: token}]
{{- end }}
