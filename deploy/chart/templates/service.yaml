# Where a client first calls. From then on it dials each member by the pod's own name.
apiVersion: v1
kind: Service
metadata: {{- include "watchd.metadata" (list . "") | nindent 2 }}
  annotations:
    # Argo CD compares no hooks, so without this a revocation alone would not start a sync.
    checksum/secrets: {{ include "watchd.secretsSpec" . | sha256sum }}
spec:
  selector: {{- include "watchd.selector" (list . "node") | nindent 4 }}
  ports:
    - {name: watchd, port: {{ include "watchd.port" (list . "node") }}, targetPort: watchd}
