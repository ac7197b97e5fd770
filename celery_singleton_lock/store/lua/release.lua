-- Frees what a token has, and only that: its seats and its ticket. Then wakes who is next.
--   KEYS  epoch; record and line of each lock; for a message, its marker and its generation's
--   a     token, limits; waiter, task, id if it may be in a line
--         for a message: call, gen, rank, ttl, memory, interval, readable, copied, and outcome:
--           'success', 'failure', 'ignored'  the job is over, and followers share that
--           'retry', 'merged'                this message is over
--           'lost'                           it gave no outcome, so a follower or a copy may run
--           'waiting'                        it will be back
--shortcut shortcuts/release.lua runs first, and must agree with this
--include records lines jobs

local function finish(job)
  local state, markers = job.state, 2 * #a.limits + 1
  local run = state.run == a.token and job.run
  local over = a.outcome == 'success' or a.outcome == 'failure' or a.outcome == 'ignored'
  withdraw(job)
  if a.outcome ~= 'lost' and (a.copied or run and run.copied) then
    leave_marker(KEYS[markers + 1], {ends = now + a.memory})
  end
  -- The newest rank is kept while an older message, or this one, may still come.
  local newest = a.rank and state.newest
  if newest and not newest.contested and not next(state.claims) and (newest.rank == '0' or over and newest.rank == a.rank) then
    state.newest = nil
  end
  if not (run and run.gen) then return end

  if over and a.interval and a.outcome ~= 'failure' then
    state.recent = {id = run.id, gen = run.gen, stored = run.stored and a.outcome == 'success',
      finished = true, ends = run.since + a.interval}
  elseif state.recent and state.recent.gen == run.gen then
    state.recent = nil
  end
  if over and (run.shared or run.lent or state.recent) then
    local needed = math.max(now, run.horizon or 0, state.recent and state.recent.ends or 0)
    leave_marker(KEYS[markers + 2], {id = run.id, readable = a.readable, lent = run.lent, ends = needed + a.memory})
  end
end

write_even_if_full()
if a.call then
  local job = open_job(KEYS[2], KEYS[3])
  if a.outcome ~= 'waiting' then finish(job) end
  if job.state.run == a.token then job.state.run = nil end
end
for i, lock in ipairs(open_locks(2, #a.limits)) do
  if a.waiter and lock.state.waiters and not seat_of(lock, a.token) then
    redis.call('ZREM', lock.line, ticket_of(a.token, a.limits[i], a))
  end
  put(lock, a.token, false)
end
save_all()
return ''
