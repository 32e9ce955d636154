{{- range $component := list "coordinator" "node" }}
{{- $set := list $ $component }}
{{- $values := get $.Values $component }}
{{- $name := printf "%s-%s" (include "watchd.name" $) $component }}
{{- $isNode := eq $component "node" }}
{{- $port := include "watchd.port" $set }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "watchd.metadata" $set | nindent 2 }}
data:
  watchd.toml: |
    tls-cert = "/etc/watchd/tls/tls.crt"
    tls-key = "/etc/watchd/tls/tls.key"
    tls-ca = "/etc/watchd/tls/ca.crt"

    [client]
    endpoint = "localhost:{{ $port }}"

    [{{ $component }}]
    {{ ternary "coordinators" "peers" $isNode }} = {{ include "watchd.coordinators" $ }}
    {{- include "watchd.settings" $set | trim | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "watchd.metadata" $set | nindent 2 }}
spec:
  clusterIP: None
  # Coordinators must meet before they are ready, and a node serves on while it stops.
  publishNotReadyAddresses: true
  selector: {{- include "watchd.selector" $set | nindent 4 }}
  ports:
    - {name: watchd, port: {{ $port }}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "watchd.metadata" $set | nindent 2 }}
spec:
  serviceName: {{ $name }}
  replicas: {{ int $values.replicas }}
  # No coordinator is ready until all have started, and no pod should wait for another's repair.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "watchd.selector" $set | nindent 6 }}
  template:
    metadata:
      labels: {{- include "watchd.podLabels" $set | nindent 8 }}
      annotations:
        {{- $checksum := dict "checksum/settings" (include "watchd.settings" $set | sha256sum) }}
        {{- merge $checksum $values.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "watchd.pod" $set | nindent 6 }}
      terminationGracePeriodSeconds: {{ add 30 (ternary $.Values.node.stopTimeoutSeconds 0 $isNode) }}
      containers:
        - name: watchd
          {{- include "watchd.image" (list $ $.Values.image) | nindent 10 }}
          args:
            - {{ $component }}
            - --advertise=$(POD_NAME).{{ include "watchd.domain" $set }}:{{ $port }}
            {{- if $isNode }}
            - --name=$(POD_NAME)
            - --zone=$(POD_ZONE)
            {{- end }}
          env:
            # Not a flag, so that `kubectl exec POD -- watchd status` reads it too.
            - {name: WATCHD_CONFIG, value: /etc/watchd/config/watchd.toml}
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            {{- if $isNode }}
            - name: POD_ZONE
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}
            {{- end }}
            {{- with $values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: watchd, containerPort: {{ $port }}}
          # Opening a store after a crash can take minutes.
          startupProbe:
            httpGet: {scheme: HTTPS, port: watchd, path: /healthz}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: {scheme: HTTPS, port: watchd, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {scheme: HTTPS, port: watchd, path: /readyz}
            initialDelaySeconds: {{ int $.Values.readyDelaySeconds }}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 3
          # A refusal to start then shows in `kubectl describe`.
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml $values.resources | nindent 12 }}
          securityContext: {{- toYaml $.Values.securityContext | nindent 12 }}
          # Whole volumes: a subPath would never show a rotated Secret.
          volumeMounts:
            - {name: data, mountPath: /var/lib/watchd}
            - {name: config, mountPath: /etc/watchd/config, readOnly: true}
            - {name: tls, mountPath: /etc/watchd/tls, readOnly: true}
            - {name: tokens, mountPath: /etc/watchd/tokens, readOnly: true}
            {{- if $isNode }}
            - {name: source, mountPath: /etc/watchd/source, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: tls
          secret:
            secretName: {{ include "watchd.tlsSecret" $ | quote }}
            defaultMode: 288 # 0440
        - name: tokens
          secret:
            secretName: {{ $.Values.auth.existingSecret | default (printf "%s-tokens" (include "watchd.name" $)) | quote }}
            defaultMode: 288
        {{- if $isNode }}
        - name: source
          secret:
            secretName: {{ required "set source.existingSecret to a Secret whose key `url` holds the database's URL" $.Values.source.existingSecret | quote }}
            defaultMode: 288
        {{- end }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ $values.storage.size }}
{{- end }}
