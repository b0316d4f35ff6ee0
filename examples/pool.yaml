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
    files:
      - path: /etc/motd
        actions: [{type: None}]
      - path: /etc/chrony.conf
        actions: [{type: Restart, restart: {serviceName: chronyd.service}}]
      - path: /etc/sysctl.d
        actions: [{type: Restart, restart: {serviceName: systemd-sysctl.service}}]
      - path: /etc/pki/ca-trust/source/anchors
        actions: [{type: Restart, restart: {serviceName: crio.service}}]
      - path: /etc/kubernetes/kubelet.conf.d
        actions: [{type: Restart, restart: {serviceName: kubelet.service}}]
      - path: /etc/containers/registries.conf.d
        actions: [{type: Reload, reload: {serviceName: crio.service}}]
    units:
      - name: crio.service
        actions: [{type: Drain}, {type: Restart, restart: {serviceName: crio.service}}]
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
