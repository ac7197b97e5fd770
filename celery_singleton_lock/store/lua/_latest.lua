-- The policies "latest" and "restart". Each call is a run of its own, and has a rank: a newer call has a higher
-- one. When a message asks for its locks, it is replaced, and does not run, if a higher rank has been published. A
-- workflow's step is never replaced.
--
-- Steady calls would then keep the job from ever running. So once a call has waited for max_wait, the job is
-- overdue, and under "latest" an outranked message may run. The job's rank state is stored as `newest`.

-- Returns the job's rank state (`newest`), which it creates if there is none. It keeps that state for as long
-- after `due` as a broker may take to deliver a message again, so that a late message still finds itself
-- outranked. `contested` is only set for workers of 0.1, which would otherwise delete the state early.
local function keep_rank_state(job, due)
  local ranks = job.state.newest or {rank = '0', ends = 0}
  ranks.contested, ranks.ends = true, math.max(ranks.ends, due + message.marker_ttl)
  job.state.newest = ranks
  return ranks
end

-- Whether `rank` is lower, and so older, than `other`. Both are text. It is false if `other` is nil.
local function is_lower_rank(rank, other)
  return tonumber(rank) < tonumber(other or 0)
end

-- Returns when a new call is to fall due: at `due`, as it asks, but no later than max_wait after the oldest call
-- that is still unserved (`since`), and not in the past. If that deadline has passed, it marks the job as
-- overdue. If no earlier call is still queued, max_wait is counted from now. If the result is before `due`, the
-- caller shortens the message's countdown: see `sooner` in assign_ranked_run.
local function apply_max_wait(job, due)
  local ranks = keep_rank_state(job, due)
  if not (ranks.since and next(job.state.claims)) then ranks.since, ranks.overdue = now, nil end
  local deadline = ranks.since + (message.max_wait or math.huge)
  ranks.overdue = ranks.overdue or deadline <= now or nil
  return math.min(due, math.max(deadline, now))
end

-- Returns the rank for a new claim, which is usually a new number. A caller that could not reach Redis has ranked
-- its message by its own clock. That rank is kept, as it tells the call's real age, unless it lies in the future:
-- a clock that is ahead must not let the message outrank calls that are made after it.
local function draw_rank()
  local rank = next_number()
  return message.rank and is_lower_rank(message.rank, rank) and message.rank or rank
end

-- Notes that this script's message has reached the broker, so that from now on lower ranks are replaced, and
-- under "restart" a running one is stopped. This waits until the caller confirms or the message arrives, because
-- a call whose publish fails must replace nothing. If the message's `claim` is given, the claims of lower ranks
-- are dropped, and counted as merged into it. Their messages stay on the broker, and is_replaced judges each when
-- it arrives.
local function note_published_rank(job, claim)
  local ranks = keep_rank_state(job, now)
  if is_lower_rank(ranks.rank, message.rank) then ranks.rank = message.rank end
  if message.policy.restarts and not is_lower_rank(message.rank, ranks.restarts) then ranks.restarts = message.rank end
  for run_name, older in pairs(claim and job.state.claims or {}) do
    if older.rank and is_lower_rank(older.rank, message.rank) then
      claim.merged = (claim.merged or 0) + (older.merged or 0) + 1
      remove_claim_from_order(job, older)
      apply_event(job, run_of_claim(run_name, older), 'drop')
    end
  end
end

-- Whether the message is a retry that a newer call has outranked already, so that it will be replaced when it
-- falls due. claim.lua gives it no entry in the call order, where the newer call would wait out its countdown. A
-- workflow's step is never replaced, so this is false for its retries.
local function is_outranked_retry(job)
  local highest_rank = (job.state.newest or {}).rank
  return message.is_retry and message.rank and not message.is_step and is_lower_rank(message.rank, highest_rank)
end

-- Chooses the one outranked message that is to run, for an overdue job whose calls are kept in order. There a
-- newer call cannot take over the turn of the one that it replaces, so the job might never reach the front. The
-- first outranked message to ask is chosen, and stays so while it asks at least every two leases. Returns whether
-- this script's message is that one.
local function try_to_spare(ranks)
  local spared = ranks.spared
  if spared and spared.rank ~= message.rank and now < spared.ends then return false end
  ranks.spared = {rank = message.rank, ends = now + 2 * message.ttl}
  return true
end

-- Whether a delivered message with a rank is to be dropped in favour of a newer call. It first notes that rank as
-- published, in case the caller's confirmation was lost. The highest rank is never replaced, nor is a workflow's
-- step. Any other message is, unless the job is overdue.
local function is_replaced(job)
  note_published_rank(job)
  local ranks = job.state.newest
  if message.is_step or ranks.rank == message.rank then return false end
  if not ranks.overdue then return true end
  -- The job is overdue, so this outranked message may run. But under "restart" it would be stopped as soon as it
  -- had started, and it must never run after a higher rank has started (`served`).
  if message.policy.restarts or is_lower_rank(message.rank, ranks.served) then return true end
  if is_ordered(job) then return not try_to_spare(ranks) end
  -- It still gives way to a newer message that is waiting for the locks, unless it has the job's permit already.
  return is_lower_rank(message.rank, ranks.waiting) and not permit_of(job, holder.token)
end

-- The ticket number of the older message that is waiting for the job's locks, or nil. This script's message
-- replaces that one, and takes over its number. Otherwise each new call would go to the back of a busy lock's
-- line, and steady calls would keep the job there. A workflow's step takes over no number.
local function inherited_ticket(job)
  local ranks = job.state.newest
  return not message.is_step and is_lower_rank(ranks.waiting or '0', message.rank) and ranks.ticket or nil
end

-- Notes this script's message as the highest rank that waits for the job's locks, unless it is a workflow's step
-- or a higher rank is waiting. It wakes the message that was noted before, so that this one learns at once that
-- it has been replaced, and does not stay at its worker until its turn.
local function note_waiting_rank(job, request)
  local ranks = keep_rank_state(job, now)
  if message.is_step or is_lower_rank(message.rank, ranks.waiting) then return end
  if ranks.token and ranks.token ~= holder.token then wake(job, ranks.token, ranks.waiter) end
  ranks.waiting, ranks.ticket, ranks.token, ranks.waiter = message.rank, request.ticket, holder.token, request.waiter
end

-- Notes that this script's message has started, unless a higher rank has started before it. The job is then no
-- longer overdue, so outranked messages are replaced again. If a newer call is still to run, its max_wait is
-- counted from now (`since`). `served` keeps the rank, so that no older message runs after this one even when the
-- job is next overdue. The note of the waiting message is cleared, unless that one is newer.
local function note_started_rank(job)
  local ranks = keep_rank_state(job, now)
  if is_lower_rank(message.rank, ranks.served) then return end
  ranks.served, ranks.overdue, ranks.spared = message.rank, nil, nil
  ranks.since = ranks.rank ~= message.rank and now or nil
  if not is_lower_rank(message.rank, ranks.waiting) then
    ranks.waiting, ranks.ticket, ranks.token, ranks.waiter = nil, nil, nil, nil
  end
end
