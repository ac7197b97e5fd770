-- Removes the holder's entries from ARGV[4] on, and pushes each message to `place` in its queue.
-- The queues are the KEYS from 6 on. Returns how many messages were pushed.
local place, only_if_dead = ARGV[2], ARGV[3] == '1'
local push = ({front = 'RPUSH', back = 'LPUSH'})[place]

-- The holder may have come back since the caller looked.
if only_if_dead and (tonumber(redis.call('ZSCORE', holders, holder)) or math.huge) > clock() then
  return 0
end

local pushed = 0
for i = 4, #ARGV do
  if remove_entry(ARGV[i], push) then pushed = pushed + 1 end
end

if redis.call('EXISTS', held) == 0 then
  redis.call('ZREM', holders, holder)
  -- A worker of release 0.2.0 that recovers a dead one leaves its fields in this hash.
  if redis.call('EXISTS', holders) == 0 then redis.call('DEL', latest_delivery) end
end
return pushed
