# A pool as it is kept in Git: which nodes it has, how they take changes, and a first MachineConfig.
apiVersion: machineconfiguration.openshift.io/v1
kind: MachineConfigPool
metadata:
  name: worker
  labels:
    machineconfiguration.openshift.io/layered: ""
spec:
  machineConfigSelector:
    matchLabels:
      machineconfiguration.openshift.io/role: worker
  nodeSelector:
    matchLabels:
      node-role.kubernetes.io/worker: ""
---
apiVersion: laminate.dev/v1alpha1
kind: LayeredPool
metadata:
  name: worker
spec:
  # A change that no rule covers drains and reboots each node.
  disruption:
    builtIn: Extended
    files:
      - path: /etc/containers/registries.conf.d/*.conf
        actions: [{type: Reload, reload: {serviceName: crio.service}}]
---
apiVersion: machineconfiguration.openshift.io/v1
kind: MachineConfig
metadata:
  name: motd
  labels:
    machineconfiguration.openshift.io/role: worker
spec:
  config:
    ignition:
      version: 3.4.0
    storage:
      files:
        - path: /etc/motd
          mode: 0644
          contents:
            source: data:,This%20node%20is%20managed%20by%20laminate.%0A
