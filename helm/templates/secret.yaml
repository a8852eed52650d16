{{- $auth := .Values.daemon.auth }}
{{- if and .Values.daemon.enabled $auth.enabled (not $auth.existingSecret) }}
{{- $installed := (lookup "v1" "Secret" .Release.Namespace (include "redoubt.tokenSecret" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "redoubt.tokenSecret" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "redoubt.labels" . | nindent 4 }}
data:
  {{- range concat $auth.operators $auth.viewers }}
  {{ quote . }}: {{ get $installed . | default (randAlphaNum 40 | b64enc) }}
  {{- end }}
{{- end }}
