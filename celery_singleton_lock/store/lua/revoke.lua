-- Notes revoked task ids and stamps, so that no call joins a message that a worker is going to discard. Workers
-- run this when they hear of a revoke, and so does revoke() on a result, so that the very next call knows of it.
-- A revoke does not name its job, so all go into one sorted set, in which the score is when each expires. This
-- stops no job and changes no claim: other scripts look there with is_revoked in _runs.lua, before a call joins a
-- run or waits for an earlier call.
--   KEYS  that set
--   args  names: the ids and stamps; lasts: for how many milliseconds to keep them

local revoked_key = next_key()
write_even_if_full()
redis.call('ZREMRANGEBYSCORE', revoked_key, '-inf', now)
for _, name in ipairs(args.names) do redis.call('ZADD', revoked_key, now + args.lasts, name) end
-- The key expires with its last member, which may be a note of a cancel: those are kept for 30 days.
local last = tonumber(redis.call('ZRANGE', revoked_key, -1, -1, 'WITHSCORES')[2])
keep_until(revoked_key, is_storable_number(last) and last or now + args.lasts)
return ''
