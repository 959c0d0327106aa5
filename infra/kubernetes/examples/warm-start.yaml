apiVersion: apps/v1
kind: Deployment
metadata: {name: model, annotations: {ranksnap.io/warm-start: "true"}}
spec:
  selector: {matchLabels: {app: model}}
  template:
    metadata: {labels: {app: model}}
    spec:
      containers:
        - {name: model, image: "registry.example/model:1", readinessProbe: {httpGet: {port: 8000}, periodSeconds: 1}}
