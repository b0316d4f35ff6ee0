# For a first try only: it has no TLS and no login, and forgets its images with its pod.
apiVersion: v1
kind: Service
metadata: {name: laminate-registry, namespace: $NAMESPACE}
spec:
  selector: {app.kubernetes.io/name: laminate, app.kubernetes.io/component: registry}
  ports: [{name: http, port: 5000}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: laminate-registry, namespace: $NAMESPACE}
spec:
  replicas: 1
  strategy: {type: Recreate}
  template:
    spec:
      automountServiceAccountToken: false
      containers:
      - name: registry
        image: $REGISTRY_IMAGE
        env: [{name: REGISTRY_STORAGE_DELETE_ENABLED, value: "true"}]
        readinessProbe: {httpGet: {path: /, port: 5000}}
        volumeMounts: [{name: images, mountPath: /var/lib/registry}]
      volumes: [{name: images, emptyDir: {}}]
