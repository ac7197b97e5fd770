-- Notes revoked task ids, so that no call joins a message that a worker is going to discard.
--   KEYS  epoch, the revoked ids
--   a     ids, memory

write_even_if_full()
redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', now)
for _, id in ipairs(a.ids) do redis.call('ZADD', KEYS[2], now + a.memory, id) end
keep_until(KEYS[2], now + a.memory)
return ''
