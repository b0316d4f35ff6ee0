{{/* The settings, with the names of imagePullSecrets, which build Jobs need too. */}}
{{- define "laminate.settings" -}}
  {{- $settings := deepCopy .Values.settings -}}
  {{- range .Values.imagePullSecrets -}}
    {{- $_ := set $settings "imagePullSecrets" (append ($settings.imagePullSecrets | default list) .name) -}}
  {{- end -}}
  {{- toYaml $settings -}}
{{- end -}}

{{/* Lays the values over the objects of a named template. It takes the root context and that name. */}}
{{- define "laminate.objects" -}}
  {{- $root := first . -}}
  {{- range splitList "\n---\n" (include (last .) $root) -}}
    {{- $object := fromYaml . -}}
    {{- $_ := merge $object.metadata.labels ($root.Values.labels | default dict) -}}

    {{- if has $object.kind (list "Deployment" "DaemonSet") -}}
      {{- include "laminate.workload" (list $root $object) -}}
    {{- else if eq $object.kind "ServiceMonitor" -}}
      {{- $_ := merge $object.metadata.labels ($root.Values.serviceMonitor.labels | default dict) -}}
    {{- else if eq $object.kind "PrometheusRule" -}}
      {{- $_ := merge $object.metadata.labels ($root.Values.prometheusRule.labels | default dict) -}}
    {{- end -}}

    {{- printf "\n---\n%s\n" (toYaml $object) -}}
  {{- end -}}
{{- end -}}

{{/* Changes a workload in place. Its one container has the name of its section of the values. */}}
{{- define "laminate.workload" -}}
  {{- $root := first . -}}
  {{- $spec := (last .).spec -}}
  {{- $pod := $spec.template.spec -}}
  {{- $container := first $pod.containers -}}
  {{- $values := get $root.Values $container.name | default dict -}}

  {{- $metadata := $spec.template.metadata -}}
  {{- $_ := merge $metadata.labels ($values.podLabels | default dict) ($root.Values.labels | default dict) -}}
  {{- with $values.podAnnotations }}{{ $_ := set $metadata "annotations" . }}{{ end -}}

  {{- if hasKey $values "replicas" }}{{ $_ := set $spec "replicas" $values.replicas }}{{ end -}}
  {{- with $values.nodeSelector }}{{ $_ := mergeOverwrite $pod.nodeSelector . }}{{ end -}}
  {{- with $values.tolerations }}{{ $_ := set $pod "tolerations" (concat ($pod.tolerations | default list) .) }}{{ end -}}
  {{- with $values.affinity }}{{ $_ := set $pod "affinity" . }}{{ end -}}
  {{- with $values.priorityClassName }}{{ $_ := set $pod "priorityClassName" . }}{{ end -}}
  {{- with $values.resources }}{{ $_ := mergeOverwrite $container.resources . }}{{ end -}}
  {{- with $root.Values.imagePullPolicy }}{{ $_ := set $container "imagePullPolicy" . }}{{ end -}}

  {{- $settings := include "laminate.settings" $root | fromYaml -}}
  {{- range $settings.imagePullSecrets | default (compact (list $settings.registry.pullSecret)) -}}
    {{- $_ := set $pod "imagePullSecrets" (append ($pod.imagePullSecrets | default list) (dict "name" .)) -}}
  {{- end -}}

  {{/* A host's resolver does not know a Service's name. */}}
  {{- if and $pod.hostNetwork (regexMatch "^[^/:]*[.]svc([./:]|$)" $settings.registry.repository) -}}
    {{- $_ := set $pod "dnsPolicy" "ClusterFirstWithHostNet" -}}
  {{- end -}}
{{- end -}}
