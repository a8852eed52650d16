{{/*
A pod template with one container. Takes a dict of:
  root         the chart's context
  component    the value of app.kubernetes.io/component
  annotations  for the pod
  spec         fields of the pod that only this kind has
  container    the same for the container
  env          variables
  mounts       a list of {name, path, readOnly, source}
  client       true for a pod that only calls the daemon, and so gets none of the volumes, variables and resources
*/}}
{{- define "redoubt.pod" -}}
{{- $values := .root.Values -}}
{{- if .client -}}
  {{- $values = omit $values "env" "envFrom" "secretMounts" "extraVolumes" "extraVolumeMounts" "resources" -}}
  {{- $_ := set $values "scratch" dict -}}
{{- end -}}
{{- $scratch := $values.scratch.volume | default (dict "emptyDir" dict) -}}
{{- $mounts := append (.mounts | default list) (dict "name" "scratch" "path" "/scratch" "readOnly" false "source" $scratch) -}}
{{- range $index, $name := $values.secretMounts -}}
  {{- $mount := dict "name" (printf "secret-%d" $index) "path" (print "/secrets/" $name) "readOnly" true -}}
  {{- $mounts = set $mount "source" (dict "secret" (dict "secretName" $name)) | append $mounts -}}
{{- end -}}
metadata:
  labels:
    {{- $own := set (include "redoubt.selector" .root | fromYaml) "app.kubernetes.io/component" .component }}
    {{- merge $own $values.podLabels | toYaml | nindent 4 }}
  {{- with merge dict (.annotations | default dict) $values.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  serviceAccountName: {{ include "redoubt.serviceAccount" .root | quote }}
  automountServiceAccountToken: false
  {{- /* A Service called redoubt would add REDOUBT_* variables. */}}
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ int64 $values.terminationGracePeriodSeconds }}
  securityContext: {{- toYaml $values.podSecurityContext | nindent 4 }}
  {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
  {{- with get $values $field }}
  {{ $field }}: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- end }}
  {{- with .spec }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  containers:
    - name: redoubt
      image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default .root.Chart.AppVersion) | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      {{- toYaml .container | nindent 6 }}
      env:
        - name: TMPDIR
          value: /scratch
        {{- with concat (.env | default list) ($values.env | default list) }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $values.envFrom }}
      envFrom: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $values.resources }}
      resources: {{- toYaml . | nindent 8 }}
      {{- end }}
      securityContext: {{- toYaml $values.securityContext | nindent 8 }}
      {{- /* Puts the error and its next step into `kubectl describe`. */}}
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
        {{- range $mounts }}
        - name: {{ .name }}
          mountPath: {{ .path }}
          readOnly: {{ .readOnly }}
        {{- end }}
        {{- with $values.extraVolumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    {{- range $mounts }}
    - name: {{ .name }}
      {{- toYaml .source | nindent 6 }}
    {{- end }}
    {{- with $values.extraVolumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end -}}
