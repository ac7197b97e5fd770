-- A worker has popped a message from its queue. From ARGV[8] on come entries that it has acknowledged.
local lease, entry, arrival, tag, time, field, only_if_missing = unpack(ARGV, 2, 7)

for i = 8, #ARGV do let_go(ARGV[i]) end

-- If the tag is there, this worker still has it, or was taken for dead and another has.
if only_if_missing == '1' and redis.call('HEXISTS', unacked, tag) == 1 then return end

redis.call('HSET', unacked, tag, field)
redis.call('ZADD', unacked_index, time, tag)
redis.call('ZADD', held, arrival, entry)
stay_alive(lease)
