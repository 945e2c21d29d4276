# A staging snapshot that matches swanctl/responder.conf. Seal it with `vsup snapshot import`.
branch: BRANCH1
chassis_id: SN-0042
auth:
  id: branch1@example.net
  psk: replace this example key
controllers:
  - address: 192.0.2.1
    id: staging@example.net
    subnets: [10.255.0.0/24]
    alarm_url: http://10.255.0.1:8470/v1/alarms

# Who may get a root shell through the tunnel; see docs/login.md.
# login:
#   keys:
#     - ssh-ed25519 AAAA... noc    # the one line of a .pub file
