"""`--cri-listen`: the CRI socket that stands between the kubelet and its runtime."""
