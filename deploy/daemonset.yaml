# streamsrv beside the kubelet of every containerd node, on port 10350, authorizing clients with
# the cluster's RBAC. Needs rbac.yaml, and an image built from the Dockerfile.
#
# Do not add --cri-listen here: a kubelet whose runtime is a pod cannot start that pod after a
# reboot, a crash or an update. To run under the kubelet, use the chart instead.
apiVersion: v1
kind: ConfigMap
metadata: {name: streamsrv, namespace: kube-system}
data:
  kubeconfig: |
    apiVersion: v1
    kind: Config
    clusters:
      - name: own
        cluster:
          server: https://kubernetes.default.svc
          certificate-authority: ca.crt
    users: [{name: own, user: {tokenFile: token}}]
    contexts: [{name: own, context: {cluster: own, user: own}}]
    current-context: own
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: streamsrv, namespace: kube-system}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: streamsrv}
  template:
    metadata:
      labels: {app.kubernetes.io/name: streamsrv}
    spec:
      serviceAccountName: streamsrv
      automountServiceAccountToken: false
      nodeSelector: {kubernetes.io/os: linux}
      hostNetwork: true  # the runtime's streaming URLs are on the node's loopback
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: streamsrv
          image: streamsrv  # replace with the name of the image that you pushed
          args:
            - serve
            - --runtime=cri
            - --exec-via=stream  # `direct` would need the node's runc, PID namespace and cgroups
            - --listen=[$(NODE_IP)]:10350
            - --node-name=$(NODE_NAME)
            - --state-dir=/var/lib/streamsrv
            - --cluster-kubeconfig=/etc/streamsrv/kubeconfig
          env:
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          ports:
            - {name: https, containerPort: 10350}
          readinessProbe:
            tcpSocket: {port: https}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          securityContext:
            capabilities: {drop: [ALL], add: [SYS_ADMIN]}  # to enter pods' network namespaces
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: cluster, mountPath: /etc/streamsrv, readOnly: true}
            - {name: state, mountPath: /var/lib/streamsrv}
            - {name: containerd, mountPath: /run/containerd, readOnly: true}
            - {name: netns, mountPath: /var/run/netns, mountPropagation: HostToContainer}
            - {name: logs, mountPath: /var/log/pods, readOnly: true}
      volumes:
        - name: cluster
          projected:
            sources:
              - configMap: {name: streamsrv}
              - configMap: {name: kube-root-ca.crt}
              - serviceAccountToken: {path: token}
        - {name: state, hostPath: {path: /var/lib/streamsrv, type: DirectoryOrCreate}}
        - {name: containerd, hostPath: {path: /run/containerd, type: Directory}}
        - {name: netns, hostPath: {path: /var/run/netns, type: DirectoryOrCreate}}
        - {name: logs, hostPath: {path: /var/log/pods, type: Directory}}
