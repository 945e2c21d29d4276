# The staging controller's config. docs/controller.md lists every key.

id: $id
address: $address    # what branches dial, on UDP ports 500, 4500 and 8470
tls_port: 443    # for sites that block UDP
management:
  address: 10.255.0.1     # this controller's address inside the tunnels
  pool: 10.255.64.0/18    # each branch gets a fixed address from this

auth: certificate
heartbeat: 1m    # each branch says this often that it is there, and asks whether to call
check_in: 4h     # and proves this often that it could be rescued

# Who may get a root shell on a branch. Copied into each snapshot.
login:
  operators: true    # root on this host, and whoever has the role operator
  record: true       # keep what each rescue shell prints
$keys
# To let people sign in from their own machines, see docs/operators.md.
# url: https://noc.example.net:8443
# web: 0.0.0.0:8443
# web_tls: {cert: /etc/vsup/web.pem, key: /etc/vsup/web.key}
# operators:
#   oidc: {issuer: https://id.example.net, client_id: vsup, client_secret_file: /etc/vsup/oidc-secret}
#   roles:
#     - {group: noc, role: operator}

# alarms:
#   - alertmanager: [http://am1.example.net:9093, http://am2.example.net:9093]
