# Build the image with `make image`, and push it to a registry that your nodes can reach.
image:
  repository: localhost/gpufence
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# gpufence's own settings; configs/gpufence.yaml describes them all. Paths are the node's.
config:
  devicePlugin: true # false sells nothing, and only enforces annotations
  resourceName: gpufence.io/millis
  placement: pack
  stateDir: /run/gpufence
  libraryDir: /var/lib/gpufence
  kubeletDir: /var/lib/kubelet
  nriSocket: /var/run/nri/nri.sock
  cdiSpecDirs: [/etc/cdi, /var/run/cdi]

# The daemon needs /dev/nvidia* and NVML. NVIDIA's runtime gives them with no privilege. Without it,
# set this to "", privileged to true, and driver.root or driver.nvml.
runtimeClassName: nvidia
privileged: false

driver:
  # Where a driver container's files are on the node. GPU Operator's is /run/nvidia/driver.
  root: ""
  # libnvidia-ml.so.1, under root. Empty: the loader's search path or, with a root,
  # /usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1.
  nvml: ""

containerd:
  # Run `gpufence install containerd` on each node. It restarts nothing. containerd 2 does not need it.
  patch: false
  # With patch: have containerd create no container while the daemon is away.
  requirePlugin: false
  config: /etc/containerd/config.toml

# For metrics and the probes, on the pod's address.
port: 9412
hostNetwork: false

resources:
  requests: { cpu: 20m, memory: 64Mi }
priorityClassName: system-node-critical
nodeSelector: {}
affinity: {}
tolerations:
  - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
podAnnotations: {}
podLabels: {}
