# A web server whose limits follow its load. docs/adaptive.md has the details.
#
# The rates below are the most that is ever allowed. The agent cuts them while a signal is over its target.

rules:
  - name: ssh
    match: {protocol: tcp, ports: 22}
    limits: [{connections: 10/min, burst: 40}]
    essential: true # guard spares it

  - name: web
    match: {protocol: tcp, ports: [80, 443]}
    limits:
      - {connections: 50/s, burst: 100}
      - {connections: 3000/s, per: rule}
    warm_up: 2min # for cold caches
    adapt:
      signal: # the worst decides
        - {cpu: 85%}
        - prometheus: "http://127.0.0.1:9090"
          query: histogram_quantile(0.95, sum by (le) (rate(http_request_duration_seconds_bucket[1m])))
          target: 300ms
      # A query over one minute is slow to show the effect of a cut. Reading it less often avoids cutting too deep.
      every: 15s
      min: 20%
