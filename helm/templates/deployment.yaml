{{- if .Values.daemon.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "redoubt.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "redoubt.labels" . | nindent 4 }}
spec:
  {{- /* The job store is a SQLite file, which only one daemon may have open. */}}
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "redoubt.daemonSelector" . | nindent 6 }}
  template:
    {{- include "redoubt.pod" (set (include "redoubt.daemon" . | fromYaml) "root" .) | nindent 4 }}
{{- end }}
