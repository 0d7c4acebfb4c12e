apiVersion: apps/v1
kind: Deployment
metadata:
  name: mistral-sched
spec:
  replicas: 2
  selector:
    matchLabels: { app: mistral-sched }
  template:
    metadata:
      labels: { app: mistral-sched }
    spec:
      serviceAccountName: mistral-sched
      containers:
        - name: engine
          image: registry.example.com/app:1 # your code, and mistral-sched[kubernetes]
          command: [mistral-sched, engine]
          env:
            - name: OS_DATABASE__CONNECTION
              valueFrom:
                secretKeyRef: { name: mistral-sched, key: connection }
            - name: OS_SCHEDULER__QUEUE_EXECUTORS
              value: pods:kubernetes
            - name: OS_KUBERNETES__POD_TEMPLATE
              value: /etc/mistral-sched/pod-template.yaml
            - name: POD_NAME
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
          volumeMounts:
            - { name: template, mountPath: /etc/mistral-sched }
          startupProbe:
            exec:
              command: [mistral-sched, check, --node]
            timeoutSeconds: 30
            periodSeconds: 5
            failureThreshold: 60
          # Patient, because it also fails while the store or the API is away.
          livenessProbe:
            exec:
              command: [mistral-sched, check, --node]
            timeoutSeconds: 30
            periodSeconds: 120
            failureThreshold: 5
      volumes:
        - name: template
          configMap: { name: mistral-sched }
