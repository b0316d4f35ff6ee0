apiVersion: v1
kind: ConfigMap
metadata:
  name: laminate-settings
  namespace: {{ .Release.Namespace }}
  labels: {{ .Values.labels | default dict | toJson }}
data:
  settings.yaml: {{ include "laminate.settings" . | quote }}
