apiVersion: ranksnap.io/v1alpha1
kind: Restore
metadata:
  name: after-upgrade
spec:
  job: train
  nodeMap: {n1: n3, n2: n4}
