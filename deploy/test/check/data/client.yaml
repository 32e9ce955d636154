# An application's pod: it has the CA and a token, and nothing of a member's.
apiVersion: v1
kind: Pod
metadata: {name: client}
spec:
  enableServiceLinks: false
  terminationGracePeriodSeconds: 1
  securityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: client
      image: "$image"
      command: [sleep, "86400"]
      env:
        - {name: WATCHD_ENDPOINT, value: "watchd:7400"}
        - {name: WATCHD_TLS_CA, value: /etc/watchd/ca.crt}
      resources:
        requests: {cpu: 100m}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: watchd, mountPath: /etc/watchd}
  volumes:
    - name: watchd
      projected:
        sources:
          - secret:
              name: watchd-tls
              items: [{key: ca.crt, path: ca.crt}]
          - secret:
              name: watchd-token-bank
              items: [{key: token, path: token}]
