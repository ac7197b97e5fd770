-- Notes revoked task ids and stamps, so that no call joins a message that a worker is going to discard.
--   KEYS  the revoked ids
--   args  names, memory

local revoked = next_key()
write_even_if_full()
redis.call('ZREMRANGEBYSCORE', revoked, '-inf', now)
for _, name in ipairs(args.names) do redis.call('ZADD', revoked, now + args.memory, name) end
keep_until(revoked, now + args.memory)
return ''
