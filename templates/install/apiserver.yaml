apiVersion: v1
kind: ServiceAccount
metadata: {name: laminate-apiserver, namespace: $NAMESPACE}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: laminate-apiserver}
rules:
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [extension-apiserver-authentication], verbs: [get]}
- {apiGroups: [apiregistration.k8s.io], resources: [apiservices], resourceNames: [v1.build.openshift.io, v1.image.openshift.io], verbs: [get, create, patch, delete]}
# This role owns the APIServices, so that they go with it however laminate is removed.
- {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [laminate-apiserver], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: laminate-apiserver, namespace: $NAMESPACE}
rules:
- {apiGroups: [""], resources: [configmaps], verbs: [get]}
- {apiGroups: [laminate.dev], resources: [imagestreams, buildconfigs, builds], verbs: [get, list, watch, create, update, patch, delete, deletecollection]}
---
apiVersion: v1
kind: Service
metadata: {name: laminate-apiserver, namespace: $NAMESPACE}
spec:
  selector: {app.kubernetes.io/name: laminate, app.kubernetes.io/component: apiserver}
  ports: [{name: https, port: 8443}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: laminate-apiserver, namespace: $NAMESPACE}
spec:
  # Each process makes a certificate of its own, so there is only ever one.
  replicas: 1
  strategy: {type: Recreate}
  template:
    spec:
      serviceAccountName: laminate-apiserver
      containers:
      - name: apiserver
        image: $IMAGE
        args: [apiserver, --listen, "[::]:8080", --serve, "[::]:8443"]
        resources: {requests: {cpu: 5m, memory: 24Mi}}
