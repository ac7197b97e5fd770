if not (a.retry or a.delay or a.policy == 'latest') then
  local stored = redis.call('HGET', KEYS[2], 'state')
  if not stored then
    local ends = now + a.ttl
    local claim = {kind = 'now', call = a.call, epoch = born, since = now, due = now, doubt = ends, ends = ends}
    redis.call('HSET', KEYS[2], 'state', cjson.encode({claims = {[a.call] = claim}, ends = ends}))
    keep_until(KEYS[2], ends)
    return cjson.encode({kind = 'own', gen = a.call, due = now})
  end

  -- In a storm of duplicates, only their count changes.
  local _, claim = only_claim(stored)
  if claim and claim.merged and claim.id and now < claim.doubt and claim.due <= now
      and claim.call ~= a.call and claim.id ~= a.parent and claim.route == a.route
      and not (claim.expires or a.pinned) and (claim.lent and claim.stored or not a.wants_result)
      and not redis.call('ZSCORE', KEYS[3], claim.id) then
    local _, at = string.find(stored, '"merged":', 1, true)
    local rest = string.find(stored, '%D', at + 1)
    redis.call('HSET', KEYS[2], 'state', string.format('%s%d%s', stored:sub(1, at), claim.merged + 1, stored:sub(rest)))
    return cjson.encode({kind = 'joined', id = claim.id})
  end
end
