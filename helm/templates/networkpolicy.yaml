{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "redoubt.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "redoubt.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "redoubt.selector" . | nindent 6 }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  ingress:
    - ports:
        - port: api
      from:
        - podSelector:
            matchLabels: {{- include "redoubt.selector" . | nindent 14 }}
        {{- with $policy.from }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  {{- with $policy.egress }}
  egress:
    - to:
        - podSelector:
            matchLabels: {{- include "redoubt.daemonSelector" $ | nindent 14 }}
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
