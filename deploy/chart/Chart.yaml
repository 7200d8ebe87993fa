apiVersion: v2
name: streamsrv
description: Puts the kubelets of the selected nodes under streamsrv, one node at a time
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
