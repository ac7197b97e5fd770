-- Reads the epoch, and begins a new one if Redis has forgotten. Runs on each new connection.
--   KEYS  epoch
--   ARGV  the id that the client knew; the server's run_id; 'ttl' or 'sweep', for how keys end.
--         Each is empty if unknown.
--   reply the id: "<born> <past> <ttl|sweep> <run_id>". `past` is 'forgot' if locks may have been
--         lost, else 'fresh'. For one lease from `born`, an epoch that forgot grants nothing, so that
--         running holders can restore their locks.

local stored = redis.call('HGET', KEYS[1], 'id')
local born, past, expiry, server = string.match(stored or '', '^(%d+) (%a+) (%a+) (.*)$')

if not born or (server ~= '' and ARGV[2] ~= '' and server ~= ARGV[2]) then
  local clock = redis.call('TIME')
  past = born and 'forgot' or 'fresh'
  born = string.format('%.0f', math.max((born or 0) + 1, clock[1] * 1000 + math.floor(clock[2] / 1000)))
end
-- A new process takes an empty server for a first install. An older one knows better.
if ARGV[1] ~= '' and string.match(ARGV[1], '^%d+') ~= born then past = 'forgot' end

local id = table.concat({born, past, ARGV[3] ~= '' and ARGV[3] or expiry or 'sweep',
  ARGV[2] ~= '' and ARGV[2] or server or ''}, ' ')
if id ~= stored then
  redis.call('PERSIST', KEYS[1]) -- a first write that even a full server takes
  redis.call('HSET', KEYS[1], 'id', id)
end
return id
