apiVersion: v1
kind: ServiceAccount
metadata: {name: laminate-daemon, namespace: $NAMESPACE}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: laminate-daemon}
rules:
# The admission policy below narrows `patch` to the daemon's own annotations on its own Node.
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
- {apiGroups: [laminate.dev], resources: [layeredpools], verbs: [get]}
# Tells whether a restarted kubelet is heard from.
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: laminate-daemon, namespace: $NAMESPACE}
rules:
- {apiGroups: [""], resources: [configmaps], verbs: [get]}
- {apiGroups: [""], resources: [secrets], resourceNames: [$PULL_SECRET], verbs: [get]}
- {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
---
# Tells whether a control-plane node's static pods, such as etcd, are back.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: laminate-daemon, namespace: kube-system}
rules:
- {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: laminate-daemon}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
  - name: from-the-daemon
    expression: request.userInfo.username == "system:serviceaccount:$NAMESPACE:laminate-daemon"
  variables:
  - {name: own, expression: $DAEMON_ANNOTATIONS}
  - {name: old, expression: "oldObject.metadata.?annotations.orValue({})"}
  - {name: new, expression: "object.metadata.?annotations.orValue({})"}
  validations:
  - expression: >-
      has(request.userInfo.extra) && "authentication.kubernetes.io/node-name" in request.userInfo.extra &&
      request.userInfo.extra["authentication.kubernetes.io/node-name"][0] == object.metadata.name
    message: laminate's daemon may change only the Node that it runs on
    reason: Forbidden
  - expression: >-
      object.spec == oldObject.spec && object.metadata.?labels == oldObject.metadata.?labels &&
      object.metadata.?finalizers == oldObject.metadata.?finalizers &&
      object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
      variables.old.all(key, key in variables.own || key in variables.new) &&
      variables.new.all(key, key in variables.own || (key in variables.old && variables.old[key] == variables.new[key]))
    message: laminate's daemon may change only its own annotations
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: laminate-daemon}
spec: {policyName: laminate-daemon, validationActions: [Deny]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: laminate-daemon, namespace: $NAMESPACE}
spec:
  # A daemon may be stopped at any point, and a smaller share would be used up by dead nodes.
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 100%}}
  template:
    spec:
      serviceAccountName: laminate-daemon
      priorityClassName: system-node-critical
      hostPID: true
      # A fix must reach a node whose network plugin is down, and cluster DNS with it.
      hostNetwork: true
      dnsPolicy: Default
      tolerations: [{operator: Exists}]
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms: [{matchExpressions: [{key: laminate.dev/pool, operator: Exists}]}]
      containers:
      - name: daemon
        image: $IMAGE
        args: [daemon, --listen, "[::]:10286", --root, /host, --enter-host]
        ports: [{name: metrics, containerPort: 10286}]
        securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0}
        resources: {requests: {cpu: 5m, memory: 24Mi}}
        volumeMounts: [{name: host, mountPath: /host, mountPropagation: HostToContainer}]
      volumes: [{name: host, hostPath: {path: /}}]
