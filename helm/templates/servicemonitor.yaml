{{- $daemon := .Values.daemon }}
{{- if and $daemon.enabled .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "redoubt.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge dict .Values.serviceMonitor.labels (include "redoubt.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "redoubt.selector" . | nindent 6 }}
  endpoints:
    - port: api
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if $daemon.auth.enabled }}
      authorization:
        credentials:
          name: {{ include "redoubt.tokenSecret" . | quote }}
          key: {{ first $daemon.auth.viewers | required "serviceMonitor needs one of daemon.auth.viewers" | quote }}
      {{- end }}
      {{- with $daemon.tls.existingSecret }}
      {{- $tls := dict "serverName" (include "redoubt.host" $) }}
      {{- if $daemon.tls.caKey }}
      {{- $_ := set $tls "ca" (dict "secret" (dict "name" . "key" $daemon.tls.caKey)) }}
      {{- end }}
      scheme: https
      tlsConfig: {{- mustMergeOverwrite $tls $.Values.serviceMonitor.tlsConfig | toYaml | nindent 8 }}
      {{- end }}
{{- end }}
