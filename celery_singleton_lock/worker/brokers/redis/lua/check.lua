-- Runs every command that the other scripts use, so that a worker learns as it connects whether
-- they would fail: an ACL may bar a key or a command, or a Cluster may have the keys in different
-- slots. KEYS[6] is the worker's interrupt list, which is safe to overwrite and is deleted at the
-- end. The later KEYS are the worker's queues, which Redis checks because they are declared. If
-- this fails, the worker takes the plain path until its next connection.
local scratch = KEYS[6]

clock()
redis.call('DEL', scratch)

redis.call('HSET', scratch, 'field', '')
redis.call('HGET', scratch, 'field')
redis.call('HEXISTS', scratch, 'field')
redis.call('HDEL', scratch, 'field')

redis.call('ZADD', scratch, 0, 'member')
redis.call('ZSCORE', scratch, 'member')
redis.call('ZCOUNT', scratch, 0, 0)
redis.call('ZRANGE', scratch, 0, 0)
redis.call('ZREM', scratch, 'member')

redis.call('LPUSH', scratch, '{}')
redis.call('RPUSH', scratch, '{}')
redis.call('EXISTS', scratch)
redis.call('EXPIRE', scratch, 0)
