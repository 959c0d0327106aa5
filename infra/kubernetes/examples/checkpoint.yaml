apiVersion: ranksnap.io/v1alpha1
kind: Checkpoint
metadata:
  name: before-upgrade
spec:
  job: train
  stop: true
