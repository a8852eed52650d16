{{- $cron := .Values.cronJob }}
{{- if $cron.enabled }}
{{- $pod := dict }}
{{- if $cron.target }}
  {{- $pod = include "redoubt.dryRunClient" . | fromYaml }}
{{- else }}
  {{- $pod = include "redoubt.apply" (dict "root" . "section" "cronJob" "flags" (list "--dry-run")) | fromYaml }}
{{- end }}
{{- $_ := set (set $pod "root" .) "component" "dry-run" }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "redoubt.name" . }}-dry-run
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "redoubt.labels" . | nindent 4 }}
spec:
  schedule: {{ quote $cron.schedule }}
  timeZone: {{ quote $cron.timeZone }}
  suspend: {{ $cron.suspend }}
  concurrencyPolicy: Forbid
  failedJobsHistoryLimit: 3
  jobTemplate:
    metadata:
      labels: {{- include "redoubt.labels" . | nindent 8 }}
    spec:
      activeDeadlineSeconds: {{ int64 $cron.activeDeadlineSeconds }}
      {{- include "redoubt.jobSpec" (dict "pod" $pod "backoffLimit" $cron.backoffLimit) | nindent 6 }}
{{- end }}
