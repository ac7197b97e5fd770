-- Fails where the other scripts would: an ACL bars one of the keys or commands, or a Cluster has
-- the keys in different slots. KEYS[6] is the caller's own, and the rest are its queues.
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
