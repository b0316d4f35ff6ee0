# The release's base needs the cluster's pull secret, and the MCO pulls each pool's image with it.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: laminate-controller, namespace: openshift-config}
rules:
- {apiGroups: [""], resources: [secrets], resourceNames: [pull-secret], verbs: [get]}
