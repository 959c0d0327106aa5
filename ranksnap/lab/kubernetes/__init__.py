"""The lab as a Kubernetes cluster: real kubelets, and ranksnap installed from its chart."""
