apiVersion: v1
kind: ServiceAccount
metadata: {name: laminate-controller, namespace: $NAMESPACE}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: laminate-builder, namespace: $NAMESPACE}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: laminate-controller}
rules:
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [pods], verbs: [list]}
- {apiGroups: [""], resources: [pods/eviction, events], verbs: [create]}
- {apiGroups: [machineconfiguration.openshift.io], resources: [machineconfigs], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [machineconfiguration.openshift.io], resources: [machineconfigpools], verbs: [get, list, watch, patch]}
- {apiGroups: [machineconfiguration.openshift.io], resources: [machineconfigpools/status], verbs: [patch]}
- {apiGroups: [machineconfiguration.openshift.io], resources: [machineconfigpools/finalizers], verbs: [update]}
# Taking an owner off an object needs `delete`, here and for streams and BuildConfigs.
- {apiGroups: [laminate.dev], resources: [layeredpools, poolrevisions], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [laminate.dev], resources: [nodeconfigs], verbs: [list, watch]}
- {apiGroups: [laminate.dev], resources: [layeredpools/status, poolrevisions/status], verbs: [patch]}
# RBAC cannot limit `create` by name. It can change no CRD that exists.
- {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get, create]}
- {apiGroups: [apiregistration.k8s.io], resources: [apiservices], resourceNames: [v1.build.openshift.io], verbs: [get]}
# The signs of a Machine Config Operator.
- {apiGroups: [apps], resources: [daemonsets], resourceNames: [machine-config-daemon], verbs: [get]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [machine-config, machine-config-controller], verbs: [get]}
- {apiGroups: [config.openshift.io], resources: [clusteroperators], resourceNames: [machine-config], verbs: [get]}
- apiGroups: [machineconfiguration.openshift.io]
  resources: [controllerconfigs, osimagestreams]
  resourceNames: [machine-config-controller, cluster]
  verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: laminate-controller, namespace: $NAMESPACE}
rules:
- {apiGroups: [""], resources: [secrets], verbs: [get, create]}
- {apiGroups: [""], resources: [configmaps], verbs: [get, create, patch, delete]}
- {apiGroups: [""], resources: [pods/log], verbs: [get]}
- {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [batch], resources: [cronjobs], verbs: [get]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
- {apiGroups: [laminate.dev, image.openshift.io], resources: [imagestreams], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [laminate.dev, build.openshift.io], resources: [buildconfigs, builds], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [build.openshift.io], resources: [buildconfigs/instantiate, builds/docker], verbs: [create]}
- {apiGroups: [image.openshift.io], resources: [imagestreammappings], verbs: [create]}
- {apiGroups: [image.openshift.io], resources: [imagestreamtags], verbs: [delete]}
---
# OpenShift's build pods report their digest and their reason for failing. A Job has no token.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: laminate-builder, namespace: $NAMESPACE}
rules:
- {apiGroups: [build.openshift.io], resources: [builds], verbs: [get]}
- {apiGroups: [build.openshift.io], resources: [builds/details], verbs: [update]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: laminate-controller, namespace: $NAMESPACE}
spec:
  replicas: 1
  template:
    spec:
      serviceAccountName: laminate-controller
      priorityClassName: system-cluster-critical
      tolerations:
      - {key: node-role.kubernetes.io/control-plane, operator: Exists}
      - {key: node-role.kubernetes.io/master, operator: Exists}
      # It must be able to come back on a node that it has cordoned.
      - {key: node.kubernetes.io/unschedulable, operator: Exists}
      containers:
      - name: controller
        image: $IMAGE
        args: [controller, --listen, "[::]:8080", --cache-dir, /cache]
        env:
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        resources: {requests: {cpu: 20m, memory: 64Mi}}
        volumeMounts: [{name: cache, mountPath: /cache}]
      volumes: [{name: cache, emptyDir: {}}]
