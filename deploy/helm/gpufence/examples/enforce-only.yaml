# With config.devicePlugin=false. NVIDIA's plugin gives out the GPU, by time-slicing, and gpufence
# holds the container to its limits.
apiVersion: v1
kind: Pod
metadata:
  name: enforce-only
  annotations:
    memory.gpufence.io: 4Gi
    compute.gpufence.io: 30%
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: debian:bookworm-slim
      command: [nvidia-smi]
      resources:
        limits:
          nvidia.com/gpu: 1
