apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: /var/lib/rig/super-admin.conf}
mode: iptables
clusterCIDR: 10.244.0.0/24
oomScoreAdj: 0
iptables: {localhostNodePorts: false}
# Zero leaves them alone: they are the whole machine's.
conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
