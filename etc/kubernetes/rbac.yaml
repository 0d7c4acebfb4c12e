# The engines' account. Jobs' pods need no access to the API.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: mistral-sched
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mistral-sched
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete, list, watch]
  # Optional. Only events tell why a volume cannot be mounted.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mistral-sched
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: mistral-sched
subjects:
  - kind: ServiceAccount
    name: mistral-sched
