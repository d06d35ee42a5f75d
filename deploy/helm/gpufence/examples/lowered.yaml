# Half a GPU is reserved, and the server may use 2Gi of it. The init container has the same half
# first. The sidecar gets no GPU.
apiVersion: v1
kind: Pod
metadata:
  name: lowered
  annotations:
    memory.gpufence.io/container.server: 2Gi
spec:
  initContainers:
    - name: warm-up
      image: debian:bookworm-slim
      command: [nvidia-smi]
      resources:
        limits:
          gpufence.io/millis: 500
  containers:
    - name: server
      image: debian:bookworm-slim
      command: [nvidia-smi, --loop=60]
      resources:
        limits:
          gpufence.io/millis: 500
    - name: sidecar
      image: debian:bookworm-slim
      command: [sleep, infinity]
