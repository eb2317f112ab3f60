# Every key of the language.
interfaces: [eth0, "wg*"]
egress: eth1
mode: observe
capacity: {sources: 1000, flows: 2000, bans: 3000}

allow: [192.0.2.10, {file: office.txt}]
block:
  - 203.0.113.0/24
  - {url: "https://lists.example/drop.txt"}
  - {url: "http://lists.example/bogons.txt", refresh: 10min, private: true}
groups:
  partners: [198.51.100.1-198.51.100.9, {file: /srv/partners.txt}]

rules:
  - {name: reflections, match: {source_ports: [123, 11211]}, action: drop}
  - name: partners
    match: {protocol: tcp, ports: 443, from: [partners, "2001:db8::/32"]}
    action: pass
  - name: web
    match: {protocol: tcp, ports: [80, 443, 8000-8099]}
    limits:
      - {connections: 20/s, burst: 40}
      - {connections: 600/min, algorithm: sliding-window}
      - {connections: 200/s, per: subnet, prefix: {ipv4: 20}}
      - {strays: 5000/s, per: rule}
      - {concurrent: 100}
      - {connections: 2.5/s, observe: true}
    ban: {after: 200, within: 30s, for: 5min, max: 2h, scope: host}
    action: reject
    idle: 15min
  - name: dns
    match: {protocol: udp, ports: 53, to: 192.0.2.53}
    limits: [{packets: 200/s, per: destination}, {bytes: 1MB/s, burst: 64KiB, per: flow}]
    ban: {after: 50}
  - {name: ping, match: {protocol: icmp}, limits: {packets: 1/h}}
