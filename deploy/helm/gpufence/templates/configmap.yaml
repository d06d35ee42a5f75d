apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpufence.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gpufence.labels" . | nindent 4 }}
data:
  config.yaml: |
    {{- include "gpufence.config" . | nindent 4 }}
