apiVersion: v1
kind: Service
metadata: {name: laminate-metrics, namespace: $NAMESPACE, labels: {app.kubernetes.io/component: metrics}}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: laminate}
  ports: [{name: metrics, port: 8080, targetPort: metrics}]
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {name: laminate, namespace: $NAMESPACE}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: laminate, app.kubernetes.io/component: metrics}}
  podTargetLabels: [app.kubernetes.io/component]
  endpoints: [{port: metrics}]
