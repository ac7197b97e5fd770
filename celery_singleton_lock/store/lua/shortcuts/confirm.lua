if not a.expires then
  local state, claim, gen = only_claim(redis.call('HGET', KEYS[2], 'state'))
  if gen == a.gen and not (claim.id or claim.shared or claim.patience) then
    claim.id, claim.call, claim.due, claim.route, claim.stored = a.id, a.call, a.due, a.route, a.stored
    claim.doubt = math.max(now, a.due) + a.ttl
    claim.ends = claim.doubt + a.memory
    state.ends = claim.ends
    redis.call('HSET', KEYS[2], 'state', cjson.encode(state))
    keep_until(KEYS[2], state.ends)
    return ''
  end
end
