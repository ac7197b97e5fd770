if #a.limits == 1 and a.call and not (a.copied or a.interval) then
  local stored = redis.call('HMGET', KEYS[2], 'state', a.token)
  local state, seat = stored[2] and cjson.decode(stored[1]), stored[2] and cjson.decode(stored[2])
  if seat and state.run == a.token and is_plain(state) and not next(state.claims or {})
      and not (seat.shared or seat.lent or seat.copied) then
    redis.call('DEL', KEYS[2])
    return ''
  end
end
