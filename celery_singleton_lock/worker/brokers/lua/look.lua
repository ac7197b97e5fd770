-- Renews the caller's lease, if it holds anything. Returns the time, and then the name and the
-- deadline of each other holder that is overdue, and of the one that is due next.
if redis.call('EXISTS', held) == 1 then
  renew_lease(ARGV[2])
end

local now = clock()
local reply = {now}
local overdue = redis.call('ZCOUNT', holders, '-inf', string.format('%.0f', now))
local rows = redis.call('ZRANGE', holders, 0, overdue + 1, 'WITHSCORES')
for i = 1, #rows, 2 do
  if rows[i] ~= holder then
    table.insert(reply, rows[i])
    table.insert(reply, tonumber(rows[i + 1]))
  end
end
return reply
