source: {existingSecret: source}
auth:
  tokens:
    bank: {read: [accounts, counter]}
    doomed: {read: [counter]}
authz: {enabled: true}
# So that five nodes fit on a small machine.
node:
  storage: {size: 2Gi}
  resources:
    requests: {cpu: 100m, memory: 128Mi}
