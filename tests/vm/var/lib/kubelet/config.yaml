# This kubelet lets anyone in, on a machine with no network.
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
staticPodPath: /etc/kubernetes/manifests
cgroupDriver: systemd
makeIPTablesUtilChains: false
resolvConf: ""
# For a boot in namespaces, which has the host's cgroups and disk
failCgroupV1: false
failSwapOn: false
evictionHard: {memory.available: 1Mi}
imageGCHighThresholdPercent: 100
