# yaml-language-server: $schema=/usr/share/xdplimit/policy.schema.json
#
# As installed, the limit below only counts what it would drop. `xdplimit ban` works at once.
#
# To enforce it:
#   1. Run `xdplimit status` after a busy day, and read the would_drop counters.
#   2. Allow your own addresses, proxies and load balancers, and adjust the rate.
#   3. Remove the line "observe: true".
#   4. Run `xdplimit reload --revert-after 60s`, and then `xdplimit confirm` from a new login.
#
# There are more policies in /usr/share/doc/xdplimit/examples.

# Without this, the interfaces with a default route are filtered.
# interfaces: [eth0]

# Addresses that are never limited or banned.
# allow: [192.0.2.10, 198.51.100.0/24]

rules:
  - name: default
    match: {protocol: tcp}
    limits:
      - connections: 50/s # new ones, from each source
        burst: 200
        observe: true
