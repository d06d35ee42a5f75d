# A quarter of one GPU's memory and time. nvidia-smi shows that as the card's size.
apiVersion: v1
kind: Pod
metadata:
  name: quarter
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: debian:bookworm-slim
      command: [nvidia-smi]
      resources:
        limits:
          gpufence.io/millis: 250
