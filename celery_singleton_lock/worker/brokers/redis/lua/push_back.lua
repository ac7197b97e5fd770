-- Pushes the message ARGV[2] to the front of its queue KEYS[6], which is the end that BRPOP pops.
-- KEYS[7] is new for each call of `Registry.push_back`, and says for ARGV[3] seconds that its push
-- was made. A repeat cannot look in the queue instead, as a worker may have popped the message.
local queue, pushed = KEYS[6], KEYS[7]
if redis.call('EXISTS', pushed) == 1 then return end

-- The push comes first, because Redis does not undo the writes of a script that fails.
redis.call('RPUSH', queue, ARGV[2])
redis.call('HSET', pushed, 'pushed', 1)
redis.call('EXPIRE', pushed, ARGV[3])
