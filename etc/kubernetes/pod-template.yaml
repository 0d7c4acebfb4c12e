# The pod that each job gets. Do not apply it: engines read it from a ConfigMap.
apiVersion: v1
kind: Pod
spec:
  automountServiceAccountToken: false
  containers:
    - name: job
      image: registry.example.com/app:1 # your code, and mistral-sched
      command: [mistral-sched]
      env:
        - name: OS_DATABASE__CONNECTION
          valueFrom:
            secretKeyRef: { name: mistral-sched, key: connection }
      resources:
        requests: { cpu: 250m, memory: 256Mi }
        limits: { memory: 256Mi }
