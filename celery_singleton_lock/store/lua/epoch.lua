-- Reads the epoch, and begins a new one if Redis may have lost keys. A client runs this on each new connection,
-- and when another script has replied that the client's epoch is out of date. It has no prelude.
--   KEYS   the epoch
--   ARGV   the epoch's id as the client knew it; the server's run_id, from INFO; the expiry mode that suits the
--          server's eviction policy, 'ttl' or 'sweep'. Each is empty if the client does not know it
--   reply  the epoch's id: "<start time> <kind> <expiry mode> <run_id>"
-- The kind is 'forgot' if locks may have been lost, and else 'fresh'. For about a lease from its start, which is
-- the grace period, an epoch that forgot grants nothing, so that running holders can restore their locks. A fresh
-- one grants nothing for FRESH_GRACE_PERIOD. `acquire` in _locks.lua enforces both.

local known_id, run_id, new_expiry_mode = ARGV[1], ARGV[2], ARGV[3]
local stored_id = redis.call('HGET', KEYS[1], 'id')
local start, kind, expiry_mode, stored_run_id = string.match(stored_id or '', '^(%d+) (%a+) (%a+) (.*)$')

-- Another run_id means a restart or a failover. The keys come from a snapshot or a replica, and may be behind.
local is_other_server = start and stored_run_id ~= '' and run_id ~= '' and stored_run_id ~= run_id
if not start or is_other_server then
  local clock = redis.call('TIME')
  kind = is_other_server and 'forgot' or 'fresh'
  -- The start time is also the epoch's name, so it has to be above the last one even if this clock is behind.
  start = string.format('%.0f', math.max((start or 0) + 1, clock[1] * 1000 + math.floor(clock[2] / 1000)))
end
-- To a new process, an empty server looks like a first install. A process that knew another epoch proves that the
-- server was in use before, so it changes the kind to 'forgot', even if another client has begun this epoch.
if known_id ~= '' and string.match(known_id, '^%d+') ~= start then kind = 'forgot' end

local id = table.concat({start, kind, new_expiry_mode ~= '' and new_expiry_mode or expiry_mode or 'sweep',
  run_id ~= '' and run_id or stored_run_id or ''}, ' ')
if id ~= stored_id then
  -- A server at maxmemory refuses a write only if it is the script's first, and it never refuses a PERSIST.
  redis.call('PERSIST', KEYS[1])
  redis.call('HSET', KEYS[1], 'id', id)
end
return id
