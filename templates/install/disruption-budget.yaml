# With two replicas, a standby is there to take the Lease when the leader's node is drained.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: laminate-controller, namespace: $NAMESPACE}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: {matchLabels: {app.kubernetes.io/name: laminate, app.kubernetes.io/component: controller}}
