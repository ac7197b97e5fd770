#: ``singleton_lock_options`` for a test with a short lease in which no request is meant to time
#: out. The default timeout is a quarter of the lease, and a busy machine can pause for longer.
LONG_TIMEOUTS = {"socket_timeout": 10, "socket_connect_timeout": 10}
