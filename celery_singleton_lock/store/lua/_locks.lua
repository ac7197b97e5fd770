-- The lock's state machine, for this script's holder. Mutual exclusion rests on this file and on _records.lua.
--
--   waiting --> reserved --> held --> released, or lapsed
--   (a ticket)  (a permit)   (a permit with a fence)
--
-- It works with tokens, limits, rates, pauses and lines, and never reads `message`, a claim, a run or a marker.
-- It does know four things that come from messages. The first three change only who goes first:
--   that a lock is the holder's job (`is_job` and `keep_only_if_awaited` below);
--   that a line can have placeholders, for messages that have not arrived;
--   that a holder only waits for a run's outcome, or is back from the broker (see `request` below);
--   that a holder is a step of a workflow. The permits of the job that spans that workflow do not count against
--     the step, which is the one way for a lock to have more holders than its limit.
--
-- A holder is granted all its locks or none. `locks` is the list of their records, in the order of
-- holder.limits: the job first, if there is one, and then the named locks from the smallest limit up.
-- A variant has two records for its job, and a workflow's step has extra locks before the named ones.
-- `locks.task` is the record of the task's pause, if that exists. The record of a message's job has two flags:
--   is_job                always
--   keep_only_if_awaited  unless the policy is "wait": see join_line
--
-- `request` says how the holder asks this time. store.py sends the first five, and deliver.lua adds the rest:
--   waiter             the name of its process, if that can be woken
--   ticket             its ticket number, once it has one
--   ticket_ttl         for how long its tickets and reserved permits last. Without this, as when the pool asks,
--                      it joins no line, and if it has to wait it gives up the permits that were reserved for it
--   reserve            only reserve the permits, as the main process asks and the body cannot start yet
--   nested             it asks from a running task, while it holds another lock, or while it blocks an event loop
--   waits_for_outcome  it is a copy or a follower of the job's active run, and waits to learn how that ends
--   ticket_left        it was given back while it kept permits: the line that it stood in, and its score there
--   is_retry           its message is a retry

-- An empty server looks like a first install, but may have just lost its keys. So a 'fresh' epoch grants
-- nothing for this many milliseconds. Within that time a running holder notices the new epoch, and epoch.lua
-- changes it to 'forgot', which has a full grace period.
local FRESH_GRACE_PERIOD = 3000
-- A permit that has been reserved for this many milliseconds counts as stalled, because a holder that can start asks
-- for its grant within a few. take_stalled_reservations may then take it away, but only for a nested request or a
-- workflow's step. Otherwise it lasts while its waiter renews it.
local STALLED_AFTER = 500
-- A workflow's step can take a lock that its spanning job holds, but advance_line sees only a full lock, and
-- never wakes the step for it. So a waiting step is told to ask again after this many milliseconds.
local STEP_POLL_INTERVAL = 1000
-- Subtracting this from a ticket number moves the ticket to the front of its line. The result is negative, and
-- so below every ordinary number, and tickets that were moved in this way keep their order among themselves.
-- advance_line takes a negative number to mean that no rate holds the ticket back.
local TO_THE_FRONT = 2 ^ 52

-- Opens the holder's records from the keys that the script has not taken yet, and returns them as `locks`. A
-- script about a message has opened the job's record already, and passes it in to be the first of the list.
local function open_holder_locks(job)
  local locks = open_next_records(#holder.limits - (job and 1 or 0))
  if job then table.insert(locks, 1, job) end
  locks.task = open_task_record(holder)
  return locks
end

-- The holder's ticket for the line of its i-th lock, as it is stored there. The text does not have the ticket number,
-- which is its score. This writes nothing.
local function own_ticket(i, request)
  return encode_ticket(holder.token, holder.limits[i], request.waiter, holder)
end

-- The list of rates that the holder names for its i-th lock. It is nil if there are none, or if the holder is
-- exempt, which it says with an interval (`gap`) of 0.
local function rates_at(i)
  local rates = holder.rates and holder.rates[i]
  return rates and rates[1].gap ~= '0' and rates or nil
end

-- Whether the holder goes ahead of the line at its i-th lock. That only happens at a lock with a rate, where the
-- others may be waiting out a long min_interval, and only for two kinds of holder. One is exempt from the rate:
-- a retry, a direct call, or a call that chose its own policy. The other waits at its job just for the active run's
-- outcome.
local function skips_line(i, request)
  local names_a_rate = holder.rates and holder.rates[i]
  return names_a_rate and (not rates_at(i) or request.waits_for_outcome and i == 1)
end

-- Reserves a permit for the holder at its i-th lock, or renews the one that it has. The caller has checked that
-- there is room. Only a new reservation counts against the lock's rate. `kept_by_ticket` is the holder's ticket
-- number if it is to keep this permit while it waits for a later lock, and else nil.
local function reserve(locks, i, request, kept_by_ticket)
  local lock = locks[i]
  local old = permit_of(lock, holder.token)
  if rates_at(i) and not old then count_reservation(lock) end
  set_permit(lock, holder.token, {limit = holder.limits[i], since = old and old.since or now,
    ends = now + (request.ticket_ttl or holder.ttl), waiter = request.waiter, task = holder.task, id = holder.id,
    kept = kept_by_ticket})
end

-- Removes the holder's ticket from the line of `lock`, which is its i-th, if it has one there. It leaves the holder's
-- permit and its message's placeholder, and does not advance the line.
local function leave_line(lock, i, request)
  if request.waiter and has_line(lock) then redis.call('ZREM', lock.line, own_ticket(i, request)) end
end

-- Frees the holder's permits, held or reserved, and removes its tickets. It goes by the holder's token, so a holder
-- whose lease has lapsed cannot free its successor's lock. The script's advance_lines_and_save then hands the permits
-- on. This ends no run, and leaves a message's placeholder and its entry in the call order: finish.lua sees to those.
-- deliver.lua also calls this for a message that is not to run, or that waits for earlier calls, and
-- wait_for_task_pause for one whose task is paused.
local function release(locks, request)
  for i, lock in ipairs(locks) do
    if not permit_of(lock, holder.token) then leave_line(lock, i, request) end
    set_permit(lock, holder.token, false)
  end
  leave_task_record(locks.task, request.waiter, holder)
end

-- Prevents a deadlock for a nested request, or for a workflow's step. A permit at the i-th lock may be reserved
-- for a job that cannot start until this holder is done: that job needs the pool slot that this holder occupies,
-- or a lock that this holder or its spanning job has. So this frees every stalled reservation at the lock, kept
-- ones included, and wakes their holders, who stand in this line again only once they have asked. If that makes
-- room, this holder gets a reserved permit ahead of the line.
local function take_stalled_reservations(locks, i, request)
  local lock, has_freed_any = locks[i], false
  for token, permit in pairs(all_permits(lock)) do
    if permit and not permit.fence and now - permit.since >= STALLED_AFTER then
      set_permit(lock, token, false)
      wake(lock, token, permit.waiter)
      has_freed_any = true
    end
  end
  if has_freed_any and has_room(lock, holder.limits[i]) then
    leave_line(lock, i, request)
    reserve(locks, i, request)
  end
end

-- For a workflow's step: if a job that spans its workflow holds the i-th lock, the step must not wait for that
-- job, which ends only when the step has run. So this reserves a permit for the step, ahead of the line, if the
-- rate allows and there is room without the spanning jobs' permits. It ignores a pause of the lock too, because
-- a pause lets a job that has started finish. A pause of the step's own task does stop it, in `acquire`. Returns
-- whether a spanning job holds the lock.
local function reserve_beside_spanning_jobs(locks, i, request)
  local lock, ignored = locks[i], {} -- These permits are taken out for has_room, and put back at the end.
  for _, token in ipairs(holder.spanning_tokens) do
    local permit = permit_of(lock, token)
    if permit and permit.workflow then
      ignored[token] = permit
      set_permit(lock, token, false)
    end
  end
  if not next(ignored) then return false end
  ignored[PAUSE_TOKEN] = permit_of(lock, PAUSE_TOKEN)
  set_permit(lock, PAUSE_TOKEN, false)
  local is_too_early = rates_at(i) and time_until(lock, next_reservation)
  if not is_too_early and not permit_of(lock, holder.token) and has_room(lock, holder.limits[i]) then
    leave_line(lock, i, request)
    reserve(locks, i, request)
  end
  for token, permit in pairs(ignored) do set_permit(lock, token, permit) end
  return true
end

-- True for a step of a spanned workflow, at any lock where the spanning job may be in its way: that job may hold
-- the lock, or another job may keep the lock while it waits for the spanning job. It is false at the extra locks
-- that only the workflow's steps take (`steps_only`), in whose lines they wait for each other as usual.
local function may_wait_for_spanning_job(i)
  return holder.spanning_tokens and not holder.steps_only[i]
end

-- Whether a holder that has no permit at this lock would pass nobody by taking one. Usually that means that the
-- lock has no waiters. If the line has placeholders (`expected`) and the holder has a ticket number, the line
-- must be empty, or begin with the holder's own placeholder or a later one. A holder that has no number or
-- cannot be woken, such as a direct call at its first try, does not wait for placeholders.
local function would_pass_nobody(lock, request)
  if lock.state.expected and request.waiter and request.ticket then
    local first = front_of(lock)
    return not first or first.is_placeholder and first.number >= tonumber(request.ticket)
  end
  return not lock.state.waiters
end

-- Whether the holder may take a permit at `lock`, its i-th, although none is reserved for it. There has to be room.
-- Unless it skips the line, nobody may be waiting ahead of it, and the rate must allow a reservation. A pause leaves
-- no room. The grace period is not tested here, but in `acquire`.
local function can_take_free_permit(lock, i, request)
  if not has_room(lock, holder.limits[i]) then return false end
  if skips_line(i, request) then return true end
  return would_pass_nobody(lock, request) and not (rates_at(i) and time_until(lock, next_reservation))
end

-- Whether the holder already holds this lock. It then asks again only because the reply to its grant was lost,
-- so a pause that has begun since must not stop it.
local function is_already_granted(lock)
  return (permit_of(lock, holder.token) or {}).fence
end

-- Whether this script's holder is the next to start at the lock: it has a permit, or nobody waits, or its ticket
-- is at the front. Where a lock has several rates, only that holder may choose the one that the line moves by.
local function is_next_to_start(lock)
  if permit_of(lock, holder.token) or not lock.state.waiters then return true end
  local first = front_of(lock)
  return not first or first.token == holder.token
end

-- Brings a lock up to date before the holder is judged there: it stores the `rates` that the holder names, if
-- any, and advances the line, which may reserve a permit for this holder. If the lock has several rates and this
-- holder is next, the line is to move by the strictest for it. That is checked both before and after the line
-- advances, because advancing can bring this holder to the front.
local function update_rates_and_line(lock, rates)
  if rates then register_rates(lock, rates, holder.ttl) end
  local has_several_rates = rates and lock.state.pace.others
  if has_several_rates and is_next_to_start(lock) then use_strictest_rate(lock, rates) end
  advance_line(lock)
  if has_several_rates and is_next_to_start(lock) then use_strictest_rate(lock, rates) end
end

-- The position in `locks` of the first lock that the holder cannot have now, or nil if it can have them all. On
-- the way it advances those locks' lines, and may reserve permits for a nested request or a workflow's step.
local function first_unavailable_lock(locks, request)
  for i, lock in ipairs(locks) do
    update_rates_and_line(lock, rates_at(i))
    -- A step's retry waits out a pause like any retry, as the step may have paused the lock itself to back off.
    local is_held_by_spanning_job = holder.spanning_tokens and not (request.is_retry and is_paused(lock))
      and reserve_beside_spanning_jobs(locks, i, request)
    if is_paused(lock) and not (is_already_granted(lock) or is_held_by_spanning_job) then return i end
    local risks_deadlock = (request.nested or may_wait_for_spanning_job(i)) and request.ticket_ttl
    if risks_deadlock and not permit_of(lock, holder.token) then take_stalled_reservations(locks, i, request) end
    if not (permit_of(lock, holder.token) or can_take_free_permit(lock, i, request)) then return i end
  end
  -- A reserved permit does not prove that the rate allows a start. Jobs whose permits were reserved an interval
  -- apart may all have waited for a pool slot, and get one at the same moment.
  for i, lock in ipairs(holder.rates and locks or {}) do
    if rates_at(i) and not rates_allow_start(lock, rates_at(i)) then return i end
  end
end

-- Two holders that list the same locks in different orders can each keep a permit that the other waits for.
-- join_line calls this when the holder keeps permits, and has put `ticket` into the line of a lock where others
-- keep some. It does not look for a cycle: the older holder, which has the lower ticket number, always wins.
local function break_deadlock(lock, ticket, request)
  for token, permit in pairs(all_permits(lock)) do
    if permit and permit.kept then -- `kept` is the ticket number of the permit's holder.
      if tonumber(permit.kept) > tonumber(request.ticket) then
        -- The other holder is younger, and loses its permit. Both go to the front of this line, the older first.
        set_permit(lock, token, false)
        register_waiter(lock, permit.waiter, permit.ends)
        redis.call('ZADD', lock.line,
          digits(permit.kept - TO_THE_FRONT), encode_ticket(token, permit.limit, permit.waiter, permit),
          digits(request.ticket - TO_THE_FRONT), ticket)
      else
        -- The other holder is older. It is woken to ask again, and then takes this holder's permit if it needs
        -- it. In case that wake-up is lost, `in_the_way` makes its waiter's heartbeat tell it the same.
        permit.in_the_way, lock.changed[token] = true, true
      end
      wake(lock, token, permit.waiter)
    end
  end
end

-- Puts the holder into the line of the one lock that it cannot have, which is verdict.lock. It keeps reserved
-- permits at the locks before that one, and gives up all that it has at later ones. Later locks have larger
-- limits, so a job that waits for its own account's lock takes no room in a lock that all accounts share.
--
-- Every kept permit has to be renewed by its waiter's heartbeat. So at a record with `keep_only_if_awaited`, the
-- holder keeps a permit that it has already, as after waiting for it, but does not reserve a free one.
local function join_line(locks, request, verdict)
  local awaited, has_passed_a_lock = verdict.lock, false
  local had_permit_there = permit_of(locks[awaited], holder.token)
  for i, lock in ipairs(locks) do
    local has_permit = permit_of(lock, holder.token)
    if i < awaited and (has_permit or not lock.keep_only_if_awaited) then
      reserve(locks, i, request, request.ticket)
      verdict.keeps = true
      has_passed_a_lock = has_passed_a_lock or has_permit and not lock.is_job
    else
      set_permit(lock, holder.token, false)
    end
    if i ~= awaited then leave_line(lock, i, request) end
  end
  -- A holder that comes from the line of an earlier lock joins the back of this one, with a new number. With its
  -- old number, each job of one tenant's long backlog would go ahead of the other tenants at a shared lock. If it
  -- had a permit here, and lost it to a pause or a rate, it has waited here already and keeps its old number.
  local lock, ticket = locks[awaited], own_ticket(awaited, request)
  local number = has_passed_a_lock and not had_permit_there and next_number() or request.ticket
  local score = skips_line(awaited, request) and digits(number - TO_THE_FRONT) or number
  -- A message that was given back while it stood in this line returns to the same position.
  if request.ticket_left and request.ticket_left.lock == awaited then score = request.ticket_left.score end
  redis.call('ZADD', lock.line, 'NX', score, ticket) -- With NX, a holder that asks again keeps its position.
  register_waiter(lock, request.waiter, now + request.ticket_ttl)
  expire_placeholders(lock)
  if verdict.keeps and (lock.state.kept or 0) > 0 then
    break_deadlock(lock, ticket, request)
    verdict.may_deadlock = true
  end
end

-- Sets the `cause` of a 'wait' verdict to 'paused' or 'rate', if that is why the holder cannot have the lock.
-- For a rate it also sets `lasts`, the time to wait, but only for a holder that stands in no line or at the front
-- of this one. The front sets a timer from that, and those behind it are woken when they get there.
local function add_wait_cause(lock, request, verdict)
  local rate_state, rates = lock.state.pace, rates_at(verdict.lock)
  if rates and rate_state.others and is_next_to_start(lock) then use_strictest_rate(lock, rates) end
  local rate_wait = rate_state and has_room(lock, holder.limits[verdict.lock]) and time_until(lock, next_reservation)
  verdict.cause = is_paused(lock) and 'paused' or rate_wait and 'rate' or nil
  if rate_wait and not request.ticket_ttl then
    verdict.lasts = rate_wait
  elseif rate_wait and front_of(lock).token == holder.token then
    verdict.lasts = rate_wait
    note_rate_timer(lock, holder.token)
  elseif rate_state and rate_state.told and rate_state.told.token == holder.token then
    -- The rate state's `told` says that this holder has set a timer, but this verdict gives it none. So it must be
    -- woken again.
    rate_state.told = nil
  end
end

-- Returns the verdict 'wait' for a holder whose whole task is paused. It gives up its permits and its tickets, so
-- that it blocks no other task at a shared lock. If it can wait, it joins the line of the task's own record.
local function wait_for_task_pause(locks, request)
  release(locks, request)
  request.ticket = request.ticket or next_number()
  if request.ticket_ttl then
    redis.call('ZADD', locks.task.line, request.ticket, task_pause_ticket(request.waiter, holder))
    register_waiter(locks.task, request.waiter, now + request.ticket_ttl)
  end
  return {kind = 'wait', cause = 'paused', ticket = request.ticket}
end

-- Gives the holder a held permit at each of its locks, all with one new fence, and counts the start against
-- their rates. `acquire` has checked that it may have them all. Returns the verdict 'granted'. For a message,
-- start_run in deliver.lua then makes the job's permit a run. A holder that asks again after a lost reply gets a
-- new fence. In a permit, `cap` is the time past which max_hold allows no renewal, `beat` is the last heartbeat,
-- and `doubt` is when the holder will have missed the next.
local function grant(locks, request)
  local fence, cap = next_number(), holder.max_hold and now + holder.max_hold
  for i, lock in ipairs(locks) do
    if rates_at(i) then
      if not permit_of(lock, holder.token) then count_reservation(lock) end
      count_start(lock, rates_at(i))
    end
    set_permit(lock, holder.token, {limit = holder.limits[i], since = now,
      ends = math.min(now + holder.ttl, cap or math.huge), cap = cap, fence = fence, epoch = epoch_start,
      beat = now, doubt = now + holder.overdue_after,
      worker = holder.worker, pid = holder.pid, task = holder.task, id = holder.id})
  end
  return {kind = 'granted', fence = fence, epoch = epoch_start, ticket = request.ticket}
end

-- Asks for all of the holder's locks, for acquire.lua and deliver.lua. Returns one of three verdicts:
--   'granted'   it holds them all
--   'reserved'  it could have them all, but asked only to reserve them
--   'wait'      it cannot have them yet. With request.ticket_ttl it now stands in one line, and without that it
--               is left with no permit
local function acquire(locks, request)
  local is_task_paused = locks.task and is_paused(locks.task)
  if is_task_paused and not (request.waits_for_outcome or is_already_granted(locks[1])) then
    return wait_for_task_pause(locks, request)
  end
  leave_task_record(locks.task, request.waiter, holder)
  local verdict
  local grace_period_ends = epoch_start + (epoch_kind == 'forgot' and holder.grace_period or FRESH_GRACE_PERIOD)
  if now < grace_period_ends then
    -- Nothing is granted yet, as running holders may still restore their locks. The holder waits at its first
    -- lock, or at the second if the first is a job whose permit it would not keep: the order that matters is
    -- then the second's. The state's `closed` stops advance_line there until the grace period ends.
    local i = locks[1].keep_only_if_awaited and locks[2] and 2 or 1
    verdict = {kind = 'wait', lock = i, cause = epoch_kind, lasts = grace_period_ends - now}
    locks[i].state.closed = math.max(locks[i].state.closed or 0, grace_period_ends)
    for _, lock in ipairs(locks) do set_permit(lock, holder.token, false) end
  else
    local awaited = first_unavailable_lock(locks, request)
    if not (awaited or request.reserve) then return grant(locks, request) end
    verdict = {kind = awaited and 'wait' or 'reserved', lock = awaited}
    if awaited and may_wait_for_spanning_job(awaited) then -- No wake-up may come, so the step is told when to ask.
      local rate_wait = rates_at(awaited) and time_until(locks[awaited], next_reservation)
      verdict.cause, verdict.lasts = rate_wait and 'rate' or nil, rate_wait or STEP_POLL_INTERVAL
    end
  end
  request.ticket = request.ticket or next_number()
  verdict.ticket = request.ticket
  if verdict.kind == 'reserved' then
    for i = 1, #locks do reserve(locks, i, request) end
  elseif request.ticket_ttl then
    join_line(locks, request, verdict)
  else
    for _, lock in ipairs(locks) do set_permit(lock, holder.token, false) end
  end
  if verdict.kind == 'wait' and not verdict.cause then add_wait_cause(locks[verdict.lock], request, verdict) end
  return verdict
end
