"""Kubeconfigs: which server to call, and with which credentials."""
