maintenance:
  recover_after: 1h    # until a story shortens it
restart: {delay: 250ms}
tunnel: {esp: auto}    # the test shows that this comes to mean the kernel

services:
  dataplane:
    command: [sleep, infinity]
  login:
    command: [socat, -t60, 'TCP6-LISTEN:22,ipv6only=0,fork,reuseaddr', 'SYSTEM:echo BRANCH1; exec cat']
    critical: false
  glutton:
    command:
      - socat
      - -t60
      - TCP-LISTEN:7000,bind=127.0.0.1,fork,reuseaddr
      - SYSTEM:read size; dd if=/dev/zero of=/dev/null bs=$size count=1; echo $?
    critical: false
    limits: {memory: 32M, pids: 16, cpu: 50%}
