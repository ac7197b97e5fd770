-- A worker has popped a message from its queue.
local lease, entry, arrival, tag, time, field = unpack(ARGV, 2)

redis.call('HSET', unacked, tag, field)
redis.call('ZADD', unacked_index, time, tag)
redis.call('ZADD', held, arrival, entry)
stay_alive(lease)
