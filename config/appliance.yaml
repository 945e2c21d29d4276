# Debian's own sshd and dnsmasq under vsup, with no wrapper scripts. Disable their systemd units
# first. The dnsmasq here is a resolver for the appliance itself.

services:
  sshd:
    command: [/usr/sbin/sshd, -D, -e]
    pre_start: [/usr/sbin/sshd, -t]
    runtime_dir: /run/sshd
    ready: {tcp: "127.0.0.1:22"}
    # Logins outlive a restart of the listener. It needs no other service, so that it answers in
    # maintenance whatever is broken.
    stop: {kill: main}
    guard:
      - {file: /etc/ssh/sshd_config, check: [/usr/sbin/sshd, -t]}

  dnsmasq:
    command:
      - /usr/sbin/dnsmasq
      - --keep-in-foreground
      - --log-facility=-
      - --pid-file=
      - --conf-file=/dev/null
      - --bind-interfaces
      - --listen-address=127.0.0.1
      - --host-record=appliance.example.net,192.0.2.2
    health: {tcp: "127.0.0.1:53", every: 10s}
    ready: {tcp: "127.0.0.1:53"}
    limits: {nofile: 4096}
