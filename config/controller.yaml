# /etc/vsup/controller.yaml; docs/controller.md lists every key.

id: staging@example.net
address: 192.0.2.1          # what branches dial, on UDP ports 500 and 4500
# tls_port: 443             # for sites that block UDP; see docs/paths.md
management:
  address: 10.255.0.1       # alarms arrive here, on port 8470
  pool: 10.255.64.0/18      # each branch gets a fixed address from this
  # subnets: [198.51.100.0/24]     # more networks that reach the branches, such as the NOC's
  # allow: ["198.51.100.7:443"]    # what a branch may open there; by default nothing

# Healthy branches prove at this interval that they could be rescued; see docs/check-ins.md.
# check_in: 4h
# In between, they say at this interval that they are there, on UDP port 8470; see docs/heartbeat.md.
# heartbeat: 1m

# Certificates keep a large fleet as quick as a small one; see docs/certificates.md.
# auth: certificate

# The console and the API. By default, only this host can reach them; see docs/console.md.
# web: 127.0.0.1:8471

# For people who sign in from their own machines, open `web` to them; see docs/operators.md.
# url: https://noc.example.net:8443
# web_tls: {cert: /etc/vsup/web.pem, key: /etc/vsup/web.key}
# operators:
#   oidc: {issuer: https://id.example.net, client_id: vsup, client_secret_file: /etc/vsup/oidc-secret}
#   roles:
#     - {group: noc, role: operator}
#     - {group: acme-it, role: viewer, labels: {customer: acme}}

# audit_syslog: tcp://logs.example.net:601    # gets each entry of the audit log

# Controllers that name one database are one fleet; see docs/fleet.md.
# database: postgres://vsup:PASSWORD@db.example.net/vsup?sslrootcert=/etc/vsup/db-ca.pem

# Who may get a root shell on a branch, through its tunnel. Copied into each snapshot.
# login:
#   operators: true    # root on this host, and whoever has the role operator
#   record: true       # keep what each rescue shell prints
#   keys:
#     - ssh-ed25519 AAAA... noc    # the one line of a .pub file
#   port: 8422

# alarms:
#   - alertmanager: [http://am1.example.net:9093, http://am2.example.net:9093]
#   - syslog: tcp://logs.example.net:601
#   - {webhook: https://acme.example.net/hooks/vsup, only: {customer: acme}}
