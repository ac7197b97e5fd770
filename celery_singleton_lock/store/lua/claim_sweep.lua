-- Chooses the one worker that runs sweep.lua in each period: the first to ask once the last period has ended.
-- The epoch's field `sweep` has the end of the present period, and the token of the request that won it. If the
-- winner fails, no worker sweeps until the next period. The command `singleton sweep` does not ask here.
--   KEYS   only the epoch
--   args   token: random for each request, so that a repeat after a lost reply still wins; period: its length
--   reply  is_chosen: whether this request has won; left: the milliseconds until the period ends

local period_ends, winner = string.match(redis.call('HGET', KEYS[1], 'sweep') or '0 ', '^(%d+) (.*)$')
if tonumber(period_ends) <= now then
  period_ends, winner = now + args.period, args.token
  write_even_if_full()
  redis.call('HSET', KEYS[1], 'sweep', string.format('%.0f %s', period_ends, winner))
end
return cjson.encode({is_chosen = winner == args.token, left = period_ends - now})
