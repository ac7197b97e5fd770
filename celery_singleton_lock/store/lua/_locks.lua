-- The lock's state machine. It knows the holder's token, and nothing of messages.
--
--   waiting --> reserved --> held --> released, or lapsed
--   (a ticket)  (a permit)     (a permit with a fence)
--
-- A holder takes all its locks or none. `locks` are their records, narrowest first. A record with
-- `passing` set is one whose permit a ticket does not keep while it waits at a later lock, unless it had
-- to wait for that permit too: each kept permit costs a heartbeat. `locks.task` is from open_task.
--
-- A `bid` is how the holder asks this time:
--   waiter    the process that it is in, if it can be woken
--   ticket    its number in line, once it has one
--   ticket_ttl  for how long to count on it in line. Without, it does not line up
--   reserve   stop short of a lease, as its body cannot start yet
--   nested    it comes from a running task, or from the holder of another lock
--   rides     it waits only to learn how the run in its job's permit ends, so no pause or pace applies

-- An empty server may be one that has just lost its keys. Holders that are running notice that
-- within this time, and say so. Until then it grants nothing.
local FIRST_PAUSE = 3000
-- A reserved permit that has not been taken up for this long has stalled: a hand-off takes milliseconds.
local STALLED = 500
-- Nobody wakes a workflow's step when it could pass its host, so it asks this often.
local GUEST_PAUSE = 1000
-- Takes a ticket's number below all others, and keeps the order among tickets that were moved so.
local TO_THE_FRONT = 2 ^ 52

-- The holder's records, from the keys that are left. A message has opened its job already.
local function open_own_locks(job)
  local locks = open_locks(#holder.limits - (job and 1 or 0))
  if job then table.insert(locks, 1, job) end
  locks.task = open_task(holder)
  return locks
end

local function own_ticket(i, bid)
  return ticket_of(holder.token, holder.limits[i], bid.waiter, holder)
end

-- The rates that the holder names for that lock, unless it is exempt.
local function rates_at(i)
  local rates = holder.rates and holder.rates[i]
  return rates and rates[1].gap ~= '0' and rates or nil
end

local function goes_ahead(i, bid)
  return holder.rates and holder.rates[i] and (not rates_at(i) or bid.rides and i == 1)
end

local function reserve(locks, i, bid, kept)
  if rates_at(i) and not permit_of(locks[i], holder.token) then count_reservation(locks[i]) end
  local since = (permit_of(locks[i], holder.token) or {}).since or now
  put(locks[i], holder.token, {limit = holder.limits[i], since = since, ends = now + (bid.ticket_ttl or holder.ttl),
    waiter = bid.waiter, task = holder.task, id = holder.id, kept = kept})
end

local function leave_line(lock, i, bid)
  if bid.waiter and has_line(lock) then redis.call('ZREM', lock.line, own_ticket(i, bid)) end
end

-- Frees what the holder has, and only that: its permits and its ticket.
local function release(locks, bid)
  for i, lock in ipairs(locks) do
    if not permit_of(lock, holder.token) then leave_line(lock, i, bid) end
    put(lock, holder.token, false)
  end
  leave_task(locks.task, bid.waiter, holder)
end

-- A job that asks for more locks while it runs may occupy the pool slot, or hold the other lock,
-- that a reservation is waiting for. So it takes a reservation that has stalled.
local function take_stalled(locks, i, bid)
  local lock, taken = locks[i], false
  for other, permit in pairs(all_permits(lock)) do
    if permit and not permit.fence and now - permit.since >= STALLED then
      put(lock, other, false)
      wake(lock, other, permit.waiter)
      taken = true
    end
  end
  if taken and has_room(lock, holder.limits[i]) then
    leave_line(lock, i, bid)
    reserve(locks, i, bid)
  end
end

-- A step of a workflow passes the line of a lock that its host holds, if there is room but for that
-- host. A pause lets the host finish, so it passes that too. Returns whether a host holds the lock.
local function borrow_permit(locks, i, bid)
  local lock, lent = locks[i], {}
  for _, token in ipairs(holder.hosts) do
    local permit = permit_of(lock, token)
    if permit and permit.workflow then
      lent[token] = permit
      put(lock, token, false)
    end
  end
  if not next(lent) then return false end
  lent[PAUSE] = permit_of(lock, PAUSE)
  put(lock, PAUSE, false)
  local may_go = not (rates_at(i) and time_until(lock, next_reservation))
  if may_go and not permit_of(lock, holder.token) and has_room(lock, holder.limits[i]) then
    leave_line(lock, i, bid)
    reserve(locks, i, bid)
  end
  for token, permit in pairs(lent) do put(lock, token, permit) end
  return true
end

-- Whether it waits where its host may be in the way: of itself, or of a ticket that keeps this lock.
local function is_guest_at(i)
  return holder.hosts and not holder.among_guests[i]
end

local function is_first_in_line(lock, bid)
  if lock.state.expected and bid.waiter and bid.ticket then
    local first = front_of(lock)
    return not first or first.is_placeholder and first.number >= tonumber(bid.ticket)
  end
  return not lock.state.waiters
end

local function can_sit(lock, i, bid)
  if not has_room(lock, holder.limits[i]) then return false end
  return goes_ahead(i, bid) or is_first_in_line(lock, bid) and not (rates_at(i) and time_until(lock, next_reservation))
end

-- Whether it was granted that lock, and asks again because the reply was lost.
local function has_started(lock)
  return (permit_of(lock, holder.token) or {}).fence
end

-- Whether nobody in the lock's line comes before the holder.
local function is_next(lock)
  if permit_of(lock, holder.token) or not lock.state.waiters then return true end
  local first = front_of(lock)
  return not first or first.token == holder.token
end

-- Moves the lock's line on. Of the rates that are named for the lock, those of the next holder apply.
local function catch_up(lock, rates)
  if rates then heed_rates(lock, rates, holder.ttl) end
  local has_choice = rates and lock.state.pace.others
  if has_choice and is_next(lock) then pace_for(lock, rates, holder) end
  move_line(lock)
  if has_choice and is_next(lock) then pace_for(lock, rates, holder) end
end

-- The position of the first lock that the holder cannot have now.
local function first_closed(locks, bid)
  for i, lock in ipairs(locks) do
    catch_up(lock, rates_at(i))
    local lent = holder.hosts and borrow_permit(locks, i, bid)
    if is_paused(lock) and not (has_started(lock) or lent) then return i end
    if (bid.nested or is_guest_at(i)) and bid.ticket_ttl and not permit_of(lock, holder.token) then take_stalled(locks, i, bid) end
    if not (permit_of(lock, holder.token) or can_sit(lock, i, bid)) then return i end
  end
  -- Permits that were reserved at a steady pace may all find a pool slot at once.
  for i, lock in ipairs(holder.rates and locks or {}) do
    if rates_at(i) and not may_start(lock, rates_at(i), holder) then return i end
  end
end

-- Two tickets can each keep a permit that the other waits for, if they rank their locks differently.
-- The older one wins: it sends the younger back to the line, and is woken by a younger to do so.
local function settle_crossing(lock, mine, bid)
  for other, permit in pairs(all_permits(lock)) do
    if permit and permit.kept then
      if tonumber(permit.kept) > tonumber(bid.ticket) then
        put(lock, other, false)
        count_on(lock, permit.waiter, permit.ends)
        redis.call('ZADD', lock.line, digits(permit.kept - TO_THE_FRONT), ticket_of(other, permit.limit, permit.waiter, permit),
          digits(bid.ticket - TO_THE_FRONT), mine)
      else -- A wake-up can be lost, so its heartbeat tells it too.
        permit.in_the_way, lock.changed[other] = true, true
      end
      wake(lock, other, permit.waiter)
    end
  end
end

-- Keeps the permits before the closed lock and lines up for that one only, so a job that waits for
-- a narrow lock is in no wide lock's way.
local function line_up(locks, bid, verdict)
  local closed, moved_on = verdict.lock, false
  local had_its_turn = permit_of(locks[closed], holder.token)
  for i, lock in ipairs(locks) do
    local seated = permit_of(lock, holder.token)
    if i < closed and (seated or not lock.passing) then
      reserve(locks, i, bid, bid.ticket)
      verdict.keeps = true
      moved_on = moved_on or seated and not lock.is_job
    else
      put(lock, holder.token, false)
    end
    if i ~= closed then leave_line(lock, i, bid) end
  end
  -- A ticket that moves on joins the back of the next line, so a flooded tenant takes turns.
  local lock, mine = locks[closed], own_ticket(closed, bid)
  local number = moved_on and not had_its_turn and next_number() or bid.ticket
  local score = goes_ahead(closed, bid) and digits(number - TO_THE_FRONT) or number
  -- A message that was given back while it stood in this line returns to the same position.
  if bid.ticket_left and bid.ticket_left.lock == closed then score = bid.ticket_left.score end
  redis.call('ZADD', lock.line, 'NX', score, mine)
  count_on(lock, bid.waiter, now + bid.ticket_ttl)
  mind_the_gap(lock)
  if verdict.keeps and (lock.state.kept or 0) > 0 then
    settle_crossing(lock, mine, bid)
    verdict.crossed = true
  end
end

-- Says if a pause or a pace is what closes the lock. Of a line, only the front learns for how long.
local function explain(lock, bid, verdict)
  local pace, rates = lock.state.pace, rates_at(verdict.lock)
  if rates and pace.others and is_next(lock) then pace_for(lock, rates, holder) end
  local left = pace and has_room(lock, holder.limits[verdict.lock]) and time_until(lock, next_reservation)
  verdict.cause = is_paused(lock) and 'paused' or left and 'rate' or nil
  if left and not bid.ticket_ttl then
    verdict.lasts = left
  elseif left and front_of(lock).token == holder.token then
    verdict.lasts = left
    tell_front(lock, holder.token)
  elseif pace and pace.told and pace.told.token == holder.token then
    pace.told = nil
  end
end

-- It waits in the task's line, and is in nobody's way meanwhile.
local function sit_out_pause(locks, bid)
  release(locks, bid)
  bid.ticket = bid.ticket or next_number()
  if bid.ticket_ttl then
    redis.call('ZADD', locks.task.line, bid.ticket, paused_ticket(bid.waiter, holder))
    count_on(locks.task, bid.waiter, now + bid.ticket_ttl)
  end
  return {kind = 'wait', cause = 'paused', ticket = bid.ticket}
end

local function grant(locks, bid)
  local fence, cap = next_number(), holder.max_hold and now + holder.max_hold
  for i, lock in ipairs(locks) do
    if rates_at(i) then
      if not permit_of(lock, holder.token) then count_reservation(lock) end
      count_start(lock, rates_at(i), holder)
    end
    put(lock, holder.token, {limit = holder.limits[i], since = now, ends = math.min(now + holder.ttl, cap or math.huge),
      fence = fence, epoch = born, beat = now, doubt = now + holder.beat, cap = cap,
      worker = holder.worker, pid = holder.pid, task = holder.task, id = holder.id})
  end
  return {kind = 'granted', fence = fence, epoch = born, ticket = bid.ticket}
end

-- Returns the verdict: 'granted', 'reserved' or 'wait'.
local function acquire(locks, bid)
  if locks.task and is_paused(locks.task) and not (bid.rides or has_started(locks[1])) then
    return sit_out_pause(locks, bid)
  end
  leave_task(locks.task, bid.waiter, holder)
  local verdict
  local opens = born + (past == 'forgot' and holder.grace or FIRST_PAUSE)
  if now < opens then -- All are closed. It waits in the line that will set its turn.
    local i = locks[1].passing and locks[2] and 2 or 1
    verdict = {kind = 'wait', lock = i, cause = past, lasts = opens - now}
    locks[i].state.closed = math.max(locks[i].state.closed or 0, opens)
    for _, lock in ipairs(locks) do put(lock, holder.token, false) end
  else
    local closed = first_closed(locks, bid)
    if not (closed or bid.reserve) then return grant(locks, bid) end
    verdict = {kind = closed and 'wait' or 'reserved', lock = closed}
    if closed and is_guest_at(closed) then
      local left = rates_at(closed) and time_until(locks[closed], next_reservation)
      verdict.cause, verdict.lasts = left and 'rate' or nil, left or GUEST_PAUSE
    end
  end
  bid.ticket = bid.ticket or next_number()
  verdict.ticket = bid.ticket
  if verdict.kind == 'reserved' then
    for i = 1, #locks do reserve(locks, i, bid) end
  elseif bid.ticket_ttl then
    line_up(locks, bid, verdict)
  else
    for _, lock in ipairs(locks) do put(lock, holder.token, false) end
  end
  if verdict.kind == 'wait' and not verdict.cause then explain(locks[verdict.lock], bid, verdict) end
  return verdict
end
