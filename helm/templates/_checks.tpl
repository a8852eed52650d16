{{/*
Refuses the daemon's settings that cannot work. The daemon would too, but only after an upgrade has stopped the old pod.
*/}}
{{- define "redoubt.checkSettings" -}}
{{- $known := list "allow_unauthenticated" "allow_uris" "allowed_hosts" "allowed_origins" "drain_deadline" "exchange"
  "file_roots" "job_memory_limit" "job_retention" "lease" "log_format" "log_level" "max_connections" "max_queued_jobs"
  "max_relays" "max_running_jobs" "max_streams" "memory_limit" "protected" "relay_dir" "relay_roots" "relays"
  "resume_interrupted" "scratch_roots" "sources" "storages" "store_key" "targets" "tls_cert_file" "tls_client_ca_file" "tls_key_file" "tokens" -}}
{{- $owned := dict "listen" "daemon.service.port" "health_listen" "" "data_dir" "daemon.persistence" "scratch_dir" "scratch.volume"
  "store" "daemon.store.url" "replica_name" "" -}}
{{- range $key, $value := .Values.daemon.settings -}}
  {{- /* The daemon takes a key with dots as a path, and never sees a null. */ -}}
  {{- $name := regexFind "^[^.[]*" $key | lower -}}
  {{- if kindIs "invalid" $value -}}
  {{- else if hasKey $owned $key -}}
    {{- $instead := get $owned $key -}}
    {{- fail (printf "daemon.settings.%s is set by the chart: remove it%s" $key (and $instead (print ", and see " $instead))) -}}
  {{- else if not (or (has $name $known) (hasKey $owned $name)) -}}
    {{- fail (printf "daemon.settings.%s is no setting; there are: %s" $key (join ", " $known)) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* A line for each likely mistake. None is an error, since variables, volumes or webhooks may make up for it. */}}
{{- define "redoubt.warnings" -}}
{{- $values := .Values -}}
{{- if $values.daemon.enabled -}}
  {{- $settings := $values.daemon.settings | default dict -}}
  {{- with $settings.memory_limit -}}
    {{- $limit := $values.resources.limits.memory -}}
    {{- if ge (include "redoubt.mib" . | int64) (include "redoubt.mib" $limit | int64) -}}
      {{- printf "daemon.settings.memory_limit is not below resources.limits.memory, so a large recovery would be killed.\n" -}}
    {{- end -}}
  {{- end -}}
  {{- with $settings.drain_deadline -}}
    {{- if ge (include "redoubt.seconds" . | int64) (int64 $values.terminationGracePeriodSeconds) -}}
      {{- printf "daemon.settings.drain_deadline is not below terminationGracePeriodSeconds, so the daemon may be killed as it stops.\n" -}}
    {{- end -}}
  {{- end -}}
  {{- if and (include "redoubt.isSeveral" .) (hasPrefix "file:" (toString $settings.exchange)) (not $values.extraVolumeMounts) -}}
    {{- printf "daemon.settings.exchange is a path, but extraVolumeMounts has no volume that the replicas could share.\n" -}}
  {{- end -}}
  {{- range $key, $value := $settings -}}
    {{- include "redoubt.secretWarnings" (dict "values" $values "path" (print "daemon.settings." $key) "value" $value) -}}
  {{- end -}}
  {{- if and $values.cronJob.enabled $values.cronJob.target -}}
    {{- range $key, $kind := dict "storage" "storages" "target" "targets" -}}
      {{- $name := get $values.cronJob $key | toString -}}
      {{- $places := get $settings $kind -}}
      {{- if and (not (contains ":" $name)) (not (and (kindIs "map" $places) (hasKey $places $name))) -}}
        {{- printf "cronJob.%s is %s, which is not among daemon.settings.%s.\n" $key $name $kind -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- range $section := list "job" "cronJob" -}}
  {{- range $key := list "storage" "sinkUri" -}}
    {{- $uri := get (get $values $section) $key -}}
    {{- if and (get $values $section).enabled (kindIs "string" $uri) (include "redoubt.holdsCredential" $uri) -}}
      {{- printf "%s.%s puts a credential into the pod's spec: give {secret: NAME, key: KEY}.\n" $section $key -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* The warnings about secrets in one setting and those below it. Takes values, path and value. */}}
{{- define "redoubt.secretWarnings" -}}
{{- $secret := "(\\.(password|token|store_key)|\\.options\\.(secret.access.key|session.token|account.key|sas.token|encryption.key))$" -}}
{{- if kindIs "map" .value -}}
  {{- range $key, $value := .value -}}
    {{- include "redoubt.secretWarnings" (dict "values" $.values "path" (print $.path "." $key) "value" $value) -}}
  {{- end -}}
{{- else if not (and .value (kindIs "string" .value)) -}}
{{- else if or (regexMatch $secret .path) (include "redoubt.holdsCredential" .value) -}}
  {{- printf "%s puts a credential into the ConfigMap: give {file: /secrets/NAME/KEY} or {env: NAME}.\n" .path -}}
{{- else if and (hasSuffix "file" .path) (hasPrefix "/secrets/" .value) -}}
  {{- $name := index (splitList "/" .value) 2 -}}
  {{- $mounted := has $name (.values.secretMounts | default list) -}}
  {{- range .values.extraVolumeMounts -}}
    {{- $mounted = or $mounted (hasPrefix (toString .mountPath) $.value) -}}
  {{- end -}}
  {{- if not $mounted -}}
    {{- printf "%s is in /secrets/%s, but secretMounts does not list %s.\n" .path $name $name -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Not empty for a URI with a password or a key. */}}
{{- define "redoubt.holdsCredential" -}}
{{- if regexMatch "(?i)://[^/@]*:[^/@]+@|[?&](secret.access.key|session.token|account.key|sas.token|encryption.key)=[^&]" . }}yes{{ end -}}
{{- end -}}

{{/* A size as the daemon or Kubernetes spells it, in whole MiB; 0 for an unknown unit. */}}
{{- define "redoubt.mib" -}}
{{- $text := kindIs "string" . | ternary . (int64 . | toString) | trim | lower | trimSuffix "b" -}}
{{- $units := dict "" 1 "k" 1e3 "m" 1e6 "g" 1e9 "t" 1e12 "ki" 1024 "mi" 1048576 "gi" 1073741824 "ti" 1099511627776 -}}
{{- div (mulf (regexFind "^[0-9.]+" $text) (get $units (regexFind "[a-z]*$" $text)) | int64) 1048576 -}}
{{- end -}}

{{/* A duration such as 1m30s. Units below a second and above a day count as nothing. */}}
{{- define "redoubt.seconds" -}}
{{- $sum := 0 -}}
{{- range regexFindAll "[0-9.]+ *[a-z]+" (toString .) -1 -}}
  {{- $unit := regexFind "[a-z]+$" . -}}
  {{- $letter := regexMatch "^(ms|mil|mon)" $unit | ternary "" (trunc 1 $unit) -}}
  {{- $sum = mulf (regexFind "^[0-9.]+" .) (get (dict "s" 1 "m" 60 "h" 3600 "d" 86400) $letter) | addf $sum -}}
{{- end -}}
{{- int64 $sum -}}
{{- end -}}
