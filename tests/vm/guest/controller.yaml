id: staging@example.net
address: 198.51.100.1
management: {address: 10.255.0.1, pool: 10.255.64.0/18}
tunnel: {esp: kernel}
