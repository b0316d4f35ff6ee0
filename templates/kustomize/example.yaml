# Copy this directory, and keep the parts that you need.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
components:
- ../components/disruption-budget
- ../components/network-policy
# - ../components/service-monitor
# - ../components/prometheus-rule
# - ../components/openshift

images: [{name: localhost/laminate, newName: registry.example.com/laminate}]
labels: [{pairs: {team: platform}, includeTemplates: true}]
replicas: [{name: laminate-controller, count: 2}]

patches:
- patch: |
    apiVersion: v1
    kind: ConfigMap
    metadata: {name: laminate-settings, namespace: laminate}
    data:
      settings.yaml: |
        base: quay.io/fedora/fedora-coreos:stable
        registry: {repository: registry.example.com/os, pushSecret: laminate-push, pullSecret: laminate-pull}
- target: {kind: Deployment|DaemonSet}
  patch: |
    - {op: add, path: /spec/template/spec/imagePullSecrets, value: [{name: laminate-pull}]}
- target: {kind: Deployment, name: laminate-controller}
  patch: |
    - {op: add, path: /spec/template/spec/nodeSelector/node-role.kubernetes.io~1infra, value: ""}
    - {op: add, path: /spec/template/spec/tolerations/-, value: {key: infra, operator: Exists}}
    - {op: add, path: /spec/template/spec/priorityClassName, value: system-cluster-critical}
    - {op: add, path: /spec/template/spec/containers/0/resources/limits, value: {memory: 1Gi}}
    - op: add
      path: /spec/template/spec/affinity
      value:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
          - topologyKey: kubernetes.io/hostname
            labelSelector: {matchLabels: {app.kubernetes.io/name: laminate, app.kubernetes.io/component: controller}}
