# A Kubernetes node behind a load balancer. docs/kubernetes.md says how to deploy it.
#
# The filter sees packets as they reach the node, before any DNAT: name the node ports, not those of pods or services.
# Connections that pods open are replies, which no rule touches.

allow:
  # The nodes, the control plane and the pods. Another node forwards many clients' connections under its own address.
  - 10.0.0.0/8

groups:
  # Where the load balancer's health checks come from, and its connections if it is a proxy. Inside `allow`, they
  # would never get this far.
  balancer: [198.51.100.0/24]

rules:
  # Many clients share these addresses, so there is no limit per source and no ban. There is no ceiling either: it
  # would refuse health checks, and take the node out of service.
  - name: balancer
    match: {from: balancer}
    action: pass

  # Clients whose addresses the load balancer keeps. Each node counts on its own, unless they form a fleet.
  # A balancer that keeps the destination as well delivers to 80 and 443.
  - name: ingress
    match: {protocol: tcp, ports: [80, 443, 30000-32767]}
    limits:
      - {connections: 50/s, burst: 200}
      - {concurrent: 500}
      - {connections: 10000/s, per: rule}
    ban: {after: 1000, for: 5min, max: 1h}
