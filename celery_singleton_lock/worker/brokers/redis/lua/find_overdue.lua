-- Renews the calling worker's lease for ARGV[2] milliseconds, if it holds any message. Returns the
-- server's time, followed by the name and the lease's end of each other worker whose lease is
-- overdue, and of the one or two whose leases end next. Nothing is given back here: `Recovery` does
-- that once it has seen a lease overdue for OVERDUE_FOR seconds, and plans its next check by the
-- other rows.
if redis.call('EXISTS', held) == 1 then
  renew_lease(ARGV[2])
end

local now = clock()
local reply = {now}
local overdue = redis.call('ZCOUNT', leases, '-inf', string.format('%.0f', now))
-- Two more rows than are overdue, since one of the two may be the caller's own.
local rows = redis.call('ZRANGE', leases, 0, overdue + 1, 'WITHSCORES')
for i = 1, #rows, 2 do
  if rows[i] ~= worker then
    table.insert(reply, rows[i])
    table.insert(reply, tonumber(rows[i + 1]))
  end
end
return reply
