{{- if .Values.daemon.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "redoubt.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "redoubt.labels" . | nindent 4 }}
data:
  redoubt.toml: |
    {{- include "redoubt.settings" . | nindent 4 }}
{{- end }}
