-- Removes the worker's entries ARGV[4] and on, and pushes each one's message to the "front" or the
-- "back" of its queue, or "nowhere", as `place` says. The queues are KEYS[6] and on. A worker with
-- no entries left loses its lease too. Returns how many messages were pushed. A pushed message has
-- `redelivered` set, because `Registry._write_entry` stored it so.
local place, only_if_dead = ARGV[2], ARGV[3] == '1'
local push = ({front = 'RPUSH', back = 'LPUSH'})[place]

-- A worker that recovers another sets `only_if_dead`. Since it saw that lease overdue, the lease may
-- have been renewed, or a third worker may have recovered the messages and removed it.
if only_if_dead and (tonumber(redis.call('ZSCORE', leases, worker)) or math.huge) > clock() then
  return 0
end

local pushed = 0
for i = 4, #ARGV do
  if remove_entry(ARGV[i], push) then pushed = pushed + 1 end
end

if redis.call('EXISTS', held) == 0 then
  redis.call('ZREM', leases, worker)
  -- Release 0.2.0 does not know `latest_delivery`, and leaves a dead worker's fields in it when it
  -- recovers that worker. They are deleted here, once no worker holds any message.
  if redis.call('EXISTS', leases) == 0 then redis.call('DEL', latest_delivery) end
end
return pushed
