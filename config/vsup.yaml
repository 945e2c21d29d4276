# /etc/vsup/vsup.yaml. Only a command or a unit is required; docs/configuration.md lists every key.

maintenance:
  restarts: 4          # this many failures
  window: 15m          # within this time open the tunnel
  recover_after: 5m    # this long with all critical services ready closes it

# login: off           # no rescue login, even if the snapshot lists keys
# rescue_kit: false    # no spare copy of the programs that a rescue runs

services:
  app:
    command: [sleep, infinity]    # replace this with your own daemon, run in the foreground
