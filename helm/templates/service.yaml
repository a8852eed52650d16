{{- if .Values.daemon.enabled }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "redoubt.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "redoubt.labels" . | nindent 4 }}
  {{- with .Values.daemon.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.daemon.service.type }}
  selector: {{- include "redoubt.daemonSelector" . | nindent 4 }}
  ports:
    - name: api
      port: {{ .Values.daemon.service.port }}
      targetPort: api
{{- end }}
