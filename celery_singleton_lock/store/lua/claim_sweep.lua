-- Gives the sweep to the first worker that asks in each period.
--   KEYS  none
--   args  token, every
--   reply whether it is this token's turn, and the time until the next

local due, token = string.match(redis.call('HGET', KEYS[1], 'sweep') or '0 ', '^(%d+) (.*)$')
if tonumber(due) <= now then
  due, token = now + args.every, args.token
  write_even_if_full()
  redis.call('HSET', KEYS[1], 'sweep', string.format('%.0f %s', due, token))
end
return cjson.encode({mine = token == args.token, left = due - now})
