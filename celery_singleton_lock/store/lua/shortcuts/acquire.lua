if #a.limits == 1 and a.call and a.gen == a.call and (forgot ~= 'forgot' or now >= born + a.ttl)
    and not (a.arrived or a.rank or a.waiter or a.ticket or a.redelivered or a.max_hold) then
  local _, claim, gen = only_claim(redis.call('HGET', KEYS[2], 'state'))
  if gen == a.gen and redis.call('EXISTS', KEYS[4], KEYS[5]) == 0 then
    local holder, ends = a.holder, now + a.ttl
    local seat = {limit = 1, fence = stamp(), epoch = born, since = now, beat = now, doubt = now + a.beat, ends = ends,
      worker = holder.worker, pid = holder.pid, task = holder.task, id = holder.id, call = gen, gen = gen,
      stored = a.stored, shared = claim.shared, lent = claim.lent, merged = claim.merged, horizon = claim.horizon}
    local state = {run = a.token, taken = {['1'] = 1}, claims = {}, soonest = ends, longest = ends, ends = ends}
    redis.call('HSET', KEYS[2], 'state', cjson.encode(state), a.token, cjson.encode(seat))
    keep_until(KEYS[2], ends)
    return cjson.encode({kind = 'run', fence = seat.fence, epoch = born})
  end
end
