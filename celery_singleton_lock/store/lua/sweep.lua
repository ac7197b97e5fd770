-- Deletes what has lapsed, and gives the rest the TTL, or the lack of one, that the epoch asks for.
-- It reads each deadline itself, so a lock that was taken again since the SCAN is safe.
--   KEYS   pairs of a key and the key with its deadline: a line's or an order's record, else itself
--   args   dry_run; kinds: for each pair, the word that the key's name starts with
--   reply  for each pair 'deleted', 'repaired', 'kept', or 'foreign' if no deadline can be read

local function deadline(key, owner, kind)
  if kind == 'ran' then return cjson.decode(redis.call('GET', key)).ends end
  if kind == 'revoked' or kind == 'variants' then return tonumber(redis.call('ZRANGE', key, -1, -1, 'WITHSCORES')[2]) end
  if kind ~= 'job' and kind ~= 'lock' and kind ~= 'line' and kind ~= 'order' then return end
  local state = cjson.decode(redis.call('HGET', owner, 'state') or '{}')
  if kind == 'order' then return state.ordered and state.ordered.ends or 0 end
  if kind ~= 'line' or state.expected then return state.ends end
  for _, ends in pairs(state.waiters or {}) do
    if ends > now then return state.ends end
  end
  return 0
end

local function sweep(key, owner, kind)
  local ttl = redis.call('PTTL', key)
  if ttl == -2 then return 'kept' end -- It has gone since the SCAN.
  local readable, ends = pcall(deadline, key, owner, kind)
  if not (readable and is_number(ends)) then return 'foreign' end
  if ends <= now then
    if not args.dry_run then redis.call('UNLINK', key) end
    return 'deleted'
  end
  if (ttl >= 0) == (expiry == 'ttl') then return 'kept' end
  if not args.dry_run then keep_until(key, ends) end
  return 'repaired'
end

local fates = {}
for i, kind in ipairs(args.kinds) do
  local key = next_key()
  fates[i] = sweep(key, next_key(), kind)
end
return cjson.encode(fates)
