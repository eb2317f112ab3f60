# Makes every pod of the DaemonSet remove its node's filter, in place of running the agent:
#
#   kubectl -n xdplimit patch daemonset xdplimit --patch-file detach-patch.yaml
spec:
  updateStrategy:
    # These pods end at once and never become ready, so the rollout must not wait for them.
    rollingUpdate: {maxUnavailable: 100%}
  template:
    spec:
      containers:
        - name: xdplimit
          args: [detach]
