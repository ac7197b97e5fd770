-- Under "latest" each call is a run of its own, with a rank. A message is replaced when it arrives
-- outranked, unless its job has been put off for max_wait.

local function newest_of(job, due)
  local newest = job.state.newest or {rank = '0', ends = 0}
  newest.contested, newest.ends = true, math.max(newest.ends, due + message.memory)
  job.state.newest = newest
  return newest
end

local function is_below(rank, other)
  return tonumber(rank) < tonumber(other or 0)
end

-- When a call that asks for `due` falls due: no later than max_wait after the oldest unserved call.
local function heed_max_wait(job, due)
  local newest = newest_of(job, due)
  if not (newest.since and next(job.state.claims)) then newest.since, newest.overdue = now, nil end
  local deadline = newest.since + (message.max_wait or math.huge)
  newest.overdue = newest.overdue or deadline <= now or nil
  return math.min(due, math.max(deadline, now))
end

-- A caller that could not reach Redis ranked the message by its own clock, which may be ahead.
local function draw_rank()
  local rank = next_number()
  return message.rank and is_below(message.rank, rank) and message.rank or rank
end

-- The message is known to be on the broker, so it replaces the runs below it.
local function outrank(job, claim)
  local newest = newest_of(job, now)
  if is_below(newest.rank, message.rank) then newest.rank = message.rank end
  if message.policy.restarts and not is_below(message.rank, newest.restarts) then newest.restarts = message.rank end
  for gen, older in pairs(claim and job.state.claims or {}) do
    if older.rank and is_below(older.rank, message.rank) then
      claim.merged = (claim.merged or 0) + (older.merged or 0) + 1
      drop_place(job, older)
      move(job, claimed_run(gen, older), 'drop')
    end
  end
end

-- Whether the message is a retry that will be replaced when it falls due, so that nobody need wait for it.
local function is_outranked_retry(job)
  return message.is_retry and message.rank and not message.is_step and is_below(message.rank, (job.state.newest or {}).rank)
end

-- Where calls keep their order, a newer call cannot take over the turn of the one that it replaces. So once
-- the job is overdue, one outranked message is spared, for as long as it keeps asking.
local function is_spared(newest)
  local spared = newest.spared
  if spared and spared.rank ~= message.rank and now < spared.ends then return false end
  newest.spared = {rank = message.rank, ends = now + 2 * message.ttl}
  return true
end

local function is_replaced(job)
  outrank(job)
  local newest = job.state.newest
  if message.is_step or newest.rank == message.rank then return false end
  -- Under "restart", an outranked run would be stopped as soon as it had started.
  if not newest.overdue or message.policy.restarts or is_below(message.rank, newest.served) then return true end
  if is_ordered(job) then return not is_spared(newest) end
  return is_below(message.rank, newest.waiting) and not permit_of(job, holder.token)
end

-- The message is to take over the place of the one that it replaces, or steady calls would keep
-- the job at the back of a busy lock's line.
local function inherited_ticket(job)
  local newest = job.state.newest
  return not message.is_step and is_below(newest.waiting or '0', message.rank) and newest.ticket or nil
end

-- The call that this one replaces need not wait for its turn to learn that.
local function note_waiting(job, bid)
  local newest = newest_of(job, now)
  if message.is_step or is_below(message.rank, newest.waiting) then return end
  if newest.token and newest.token ~= holder.token then wake(job, newest.token, newest.waiter) end
  newest.waiting, newest.ticket, newest.token, newest.waiter = message.rank, bid.ticket, holder.token, bid.waiter
end

local function note_served(job)
  local newest = newest_of(job, now)
  if is_below(message.rank, newest.served) then return end
  newest.served, newest.overdue, newest.spared = message.rank, nil, nil
  newest.since = newest.rank ~= message.rank and now or nil
  if not is_below(message.rank, newest.waiting) then
    newest.waiting, newest.ticket, newest.token, newest.waiter = nil, nil, nil, nil
  end
end
