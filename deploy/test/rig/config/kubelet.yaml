apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
featureGates: {KubeletInUserNamespace: true}
authentication:
  x509: {clientCAFile: /var/lib/rig/pki/ca.crt}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
volumePluginDir: /var/lib/rig/volume-plugins
cgroupDriver: cgroupfs
oomScoreAdj: 0
maxOpenFiles: 20000
failSwapOn: false
resolvConf: ""
clusterDNS: [10.244.0.1]
clusterDomain: cluster.local
# A collected image could not be pulled again.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi, nodefs.available: 100Mi}
# How soon a changed Secret reaches a pod. The default is a minute.
syncFrequency: 10s
