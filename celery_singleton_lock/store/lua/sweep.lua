-- Deletes keys whose deadlines have passed, and gives the others a TTL or none, as the epoch's expiry mode asks.
-- One worker runs this each hour over all keys under the prefix, a page of a SCAN at a time, and so does the
-- command `singleton sweep`. It reads each deadline itself, so a lock that was taken again since the SCAN is safe.
--   KEYS   pairs: a key, and the key that stores its deadline. For a line or a call order that is its record,
--          and for any other key it is the key itself
--   args   kinds: for each pair, the first word of the key's name; dry_run: only say what would be done
--   reply  for each pair 'deleted'; 'repaired', if its TTL was set or removed; 'kept'; or 'foreign', if it has no
--          deadline that can be read, in which case it is left alone

-- The time until which a key is needed, read from the key itself or from its record, `owner`. That is 0 for a call
-- order that its record no longer uses, and for a line with neither a live waiter nor placeholders (`expected`).
-- For a key that is not in the stored format, it raises an error or returns something that is no time.
local function deadline_of(key, owner, kind)
  if kind == 'ran' then return cjson.decode(redis.call('GET', key)).ends end -- A marker.
  if kind == 'revoked' or kind == 'variants' then -- Each member's score is when it expires.
    return tonumber(redis.call('ZRANGE', key, -1, -1, 'WITHSCORES')[2])
  end
  if kind ~= 'job' and kind ~= 'lock' and kind ~= 'line' and kind ~= 'order' then return end
  local state = cjson.decode(redis.call('HGET', owner, 'state') or '{}')
  if kind == 'order' then return state.ordered and state.ordered.ends or 0 end
  if kind ~= 'line' or state.expected then return state.ends end
  for _, valid_until in pairs(state.waiters or {}) do
    if valid_until > now then return state.ends end
  end
  return 0
end

-- Deletes the key if its deadline has passed, or else sets or removes its TTL if that does not match the expiry
-- mode, as after a change of the server's eviction policy. Returns the word for the reply.
local function sweep_key(key, owner, kind)
  local ttl = redis.call('PTTL', key)
  if ttl == -2 then return 'kept' end -- The key has gone since the SCAN, so there is nothing to do.
  local is_readable, ends = pcall(deadline_of, key, owner, kind)
  if not (is_readable and is_storable_number(ends)) then return 'foreign' end
  if ends <= now then
    if not args.dry_run then redis.call('UNLINK', key) end
    return 'deleted'
  end
  local has_ttl, needs_ttl = ttl >= 0, expiry_mode == 'ttl'
  if has_ttl == needs_ttl then return 'kept' end
  if not args.dry_run then keep_until(key, ends) end
  return 'repaired'
end

local results = {}
for i, kind in ipairs(args.kinds) do
  local key = next_key()
  results[i] = sweep_key(key, next_key(), kind)
end
return cjson.encode(results)
