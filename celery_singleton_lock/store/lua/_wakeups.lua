-- How a script wakes a waiting holder. wakeups.py is the other end.

-- Publishes a wake-up on the waiter's channel, which says that this token should ask again about this record. It
-- need not mean that a permit is reserved, though a worker often takes it so, and leaves the asking to the pool:
-- see _wake_up_is_enough in worker/main/line.py. An ACL may bar the channel, hence the pcall. That only costs time:
-- a waiter also learns of its reserved permits from its heartbeat, renew_tickets.lua, and a message in the call
-- order asks again by itself.
local function wake(record, token, waiter)
  local prefix = string.sub(KEYS[1], 1, #KEYS[1] - #'epoch')
  redis.pcall('PUBLISH', prefix .. 'wake:' .. waiter, token .. ' ' .. record.key)
end
