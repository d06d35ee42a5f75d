apiVersion: v2
name: gpufence
description: Sells NVIDIA GPUs to pods in thousandths, and holds each pod to its share
type: application
version: 0.1.0
appVersion: devel
# An older kubelet drops a device plugin's CDI devices.
kubeVersion: ">=1.29.0-0"
keywords: [gpu, nvidia, device-plugin, nri, cdi]
