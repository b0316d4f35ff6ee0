# Created only where they are absent. They accept all that the Machine Config Operator's own accept.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: machineconfigs.machineconfiguration.openshift.io}
spec:
  group: machineconfiguration.openshift.io
  scope: Cluster
  names: {kind: MachineConfig, plural: machineconfigs, singular: machineconfig, shortNames: [mc]}
  versions:
  - name: v1
    served: true
    storage: true
    additionalPrinterColumns:
    - {name: IgnitionVersion, type: string, jsonPath: .spec.config.ignition.version}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        type: object
        description: Files, units and kernel settings for the nodes of the pools that select it.
        properties:
          # Unknown fields are kept, so that laminate can warn of them.
          spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: machineconfigpools.machineconfiguration.openshift.io}
spec:
  group: machineconfiguration.openshift.io
  scope: Cluster
  names: {kind: MachineConfigPool, plural: machineconfigpools, singular: machineconfigpool, shortNames: [mcp]}
  versions:
  - name: v1
    served: true
    storage: true
    subresources: {status: {}}
    additionalPrinterColumns:
    - {name: Config, type: string, jsonPath: .status.configuration.name}
    - {name: Updated, type: string, jsonPath: '.status.conditions[?(@.type=="Updated")].status'}
    - {name: Updating, type: string, jsonPath: '.status.conditions[?(@.type=="Updating")].status'}
    - {name: Degraded, type: string, jsonPath: '.status.conditions[?(@.type=="Degraded")].status'}
    - {name: MachineCount, type: number, jsonPath: .status.machineCount}
    - {name: ReadyMachineCount, type: number, jsonPath: .status.readyMachineCount}
    - {name: UpdatedMachineCount, type: number, jsonPath: .status.updatedMachineCount}
    - {name: DegradedMachineCount, type: number, jsonPath: .status.degradedMachineCount}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        type: object
        description: A set of nodes, and the MachineConfigs that they run.
        required: [spec]
        properties:
          spec:
            type: object
            x-kubernetes-preserve-unknown-fields: true
            properties:
              paused: {type: boolean}
              maxUnavailable: {x-kubernetes-int-or-string: true}
              machineConfigSelector: &selector
                type: object
                x-kubernetes-map-type: atomic
                properties:
                  matchLabels: {type: object, additionalProperties: {type: string}}
                  matchExpressions:
                    type: array
                    items:
                      type: object
                      required: [key, operator]
                      properties:
                        key: {type: string}
                        operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                        values: {type: array, items: {type: string}}
              nodeSelector: *selector
          status: {type: object, x-kubernetes-preserve-unknown-fields: true}
