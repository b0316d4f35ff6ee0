# Nothing may connect to laminate's pods, but for metrics and for the API that `oc` uses. The daemon is
# on the host's network, where no policy applies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: laminate, namespace: $NAMESPACE}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: laminate}
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [controller, apiserver]}]
  policyTypes: [Ingress]
  ingress:
  - ports: [{port: metrics, protocol: TCP}]
  - ports: [{port: 8443, protocol: TCP}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: laminate-builds, namespace: $NAMESPACE}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/component: build}}
  policyTypes: [Ingress]
