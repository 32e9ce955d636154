apiVersion: apps/v1
kind: StatefulSet
metadata: {name: postgres}
spec:
  serviceName: postgres
  selector:
    matchLabels: {app: postgres}
  template:
    metadata:
      labels: {app: postgres}
    spec:
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: "$image"
          command:
            - sh
            - -ec
            - |
              if [ ! -e /data/db/PG_VERSION ]; then
                initdb --no-sync --no-locale --encoding UTF8 --auth-local trust --auth-host scram-sha-256
                echo 'host all watchd all scram-sha-256' >>/data/db/pg_hba.conf
              fi
              chmod 700 /data/db
              exec postgres -c wal_level=logical -c listen_addresses='*' -k /data
          env:
            - {name: PGDATA, value: /data/db}
            - {name: PGHOST, value: /data}
          readinessProbe:
            exec: {command: [pg_isready]}
            periodSeconds: 2
            timeoutSeconds: 5
          # With no request it would get next to no CPU on a busy machine.
          resources:
            requests: {cpu: 100m}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
---
apiVersion: v1
kind: Service
metadata: {name: postgres}
spec:
  selector: {app: postgres}
  ports:
    - port: 5432
---
apiVersion: v1
kind: Secret
metadata: {name: source}
stringData:
  url: postgres://watchd:$password@postgres/postgres
