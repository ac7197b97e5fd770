-- Decides what becomes of a delivered message, and takes all its locks or none.
--   KEYS  epoch; record and line of each lock, narrowest first; and for a message, whose first
--         lock is its job: its own marker, its generation's marker, the revoked ids
--   a     token, limits, ttl, holder (what the seat says of it), beat (after which it has missed
--         one); max_hold, grace
--         to wait in line: waiter, patience, ticket, ordered, nested; reserve stops short of a lease
--         for a message: call, gen, rank, retry, watched, firm, alone, first_delivery, redelivered;
--         for one that made no claim: arrived, and what claim.lua takes
--   reply 'run' with the fence, 'ready', 'wait', 'follow', 'joined', 'copy', 'replaced' or 'again'
--shortcut shortcuts/acquire.lua runs first, and must agree with this
--include records lines jobs place

local token, holder, extra = a.token, a.holder, 2 * #a.limits + 1
local job = a.call and open_job(KEYS[2], KEYS[3])
local locks = open_locks(2, #a.limits)
local grace_ends = forgot == 'forgot' and born + (a.grace or a.ttl) or 0
local who = a.waiter and {waiter = a.waiter, task = holder.task, id = holder.id}
local outcome, has_copies

local function follow(run, claim)
  if run and run.gen == a.gen then
    run.shared = true
    run_changed(job)
    if not a.watched and certain(run) and not run.sealed then return {kind = 'joined', id = run.id} end
  elseif claim then
    if claim.kind == 'retry' then heed_revoke(claim, KEYS[extra + 3]) end
    if claim.kind ~= 'retry' then return end
    if not a.watched and certain(claim) then return {kind = 'joined', id = claim.id} end
    claim.shared = true
    return {kind = 'wait', delay = math.max(claim.due - now, 1)}
  elseif outcome then
    local ran = cjson.decode(outcome)
    if not a.watched then return {kind = 'joined', id = ran.id} end
    if ran.readable then return {kind = 'follow', id = ran.id} end
  end
end

-- A verdict if the message is not to take its locks.
local function screen()
  local markers = redis.call('MGET', KEYS[extra + 1], KEYS[extra + 2])
  outcome = markers[2]
  has_copies = markers[1] and cjson.decode(markers[1]).pending
  if markers[1] and not (has_copies or a.first_delivery) then return {kind = 'copy'} end
  if a.redelivered and not markers[1] then -- the first delivery may be waiting too, and must hear of this
    leave_marker(KEYS[extra + 1], {pending = true, ends = now + a.memory})
  end
  if job.state.run == token then return end -- the reply to this very request was lost
  if job.run and job.run.call == a.call then
    -- The broker may hold no other copy now, so this one waits to see whether the first dies.
    job.run.copied = true
    run_changed(job)
    return
  end
  if a.arrived then
    local placed = place(job, KEYS[extra + 3])
    if placed.kind == 'joined' then return placed end
    a.gen, a.rank = placed.gen, placed.rank
    vouch(job, a.gen, now)
    if a.gen ~= a.call then return {kind = 'again', stuck = placed.stuck} end -- for its marker's key
  end
  if a.rank then
    job.state.newest = job.state.newest or {rank = '0', ends = now + a.memory, contested = true}
    raise_rank(job, a.rank)
    if job.state.newest.rank ~= a.rank and not a.firm then return {kind = 'replaced'} end
  elseif a.gen and not (a.retry or a.alone) then
    return follow(job.run, job.state.claims[a.gen])
  end
end

-- A job that asks for more locks while it runs may occupy the pool slot, or hold the other lock,
-- that a reservation is waiting for. So it takes a reservation that has stalled.
local function take_stalled(lock, limit)
  local taken = false
  for other, seat in pairs(all_seats(lock)) do
    if seat and not seat.fence and now - seat.since >= 500 then
      put(lock, other, false)
      wake(lock, other, seat.waiter)
      taken = true
    end
  end
  if taken and has_room(lock, limit) then
    redis.call('ZREM', lock.line, ticket_of(token, limit, who))
    put(lock, token, {limit = limit, since = now, ends = now + a.ttl, waiter = who.waiter})
  end
end

-- The first lock that the token cannot have now.
local function first_closed()
  if now < grace_ends then -- all are closed: choose the one whose line sets the job's turn
    local i = job and locks[2] and not a.ordered and 2 or 1
    locks[i].state.closed = math.max(locks[i].state.closed or 0, grace_ends)
    for _, lock in ipairs(locks) do put(lock, token, false) end
    return i
  end
  for i, lock in ipairs(locks) do
    call_next(lock)
    if a.nested and a.waiter and not seat_of(lock, token) then take_stalled(lock, a.limits[i]) end
    if not seat_of(lock, token) and (lock.state.waiters or not has_room(lock, a.limits[i])) then return i end
  end
end

local function reserve(i, kept)
  local since = (seat_of(locks[i], token) or {}).since or now
  put(locks[i], token, {limit = a.limits[i], since = since, ends = now + a.patience, waiter = a.waiter,
    task = holder.task, id = holder.id, kept = kept})
end

-- Two tickets can each keep a seat that the other waits for, if they rank their locks differently.
-- The older one wins: it sends the younger back to the line, and is woken by a younger to do so.
local function settle_crossing(lock, mine)
  local function front(ticket) return string.format('%.0f', ticket - 2 ^ 52) end
  for other, seat in pairs(all_seats(lock)) do
    if seat and seat.kept then
      if tonumber(seat.kept) > tonumber(a.ticket) then
        put(lock, other, false)
        count_on(lock, seat.waiter, seat.ends)
        redis.call('ZADD', lock.line, front(seat.kept), ticket_of(other, seat.limit, seat), front(a.ticket), mine)
      end
      wake(lock, other, seat.waiter)
    end
  end
end

-- Keeps the seats before the closed lock and lines up for that one only, so a job that waits for
-- a narrow lock is in no wide lock's way.
local function line_up(closed)
  local verdict, advanced = {kind = 'wait', lock = closed}, false
  for i, lock in ipairs(locks) do
    local seated = seat_of(lock, token)
    -- A job's own record is kept only if it is contended: each kept seat costs a heartbeat.
    if i < closed and (seated or lock ~= job or a.ordered) then
      reserve(i, a.ticket)
      verdict.keeps = true
      if lock ~= job then
        advanced = advanced or seated
        verdict.delay = 3000 -- a crossing can form later, and its wake-up can be lost
      end
    else
      put(lock, token, false)
    end
    if i ~= closed and lock.state.waiters then
      redis.call('ZREM', lock.line, ticket_of(token, a.limits[i], who))
    end
  end
  -- A ticket that moves on joins the back of the next line, so a flooded tenant takes turns.
  local lock, mine = locks[closed], ticket_of(token, a.limits[closed], who)
  redis.call('ZADD', lock.line, 'NX', advanced and stamp() or a.ticket, mine)
  count_on(lock, a.waiter, now + a.patience)
  if verdict.keeps and (lock.state.kept or 0) > 0 then
    settle_crossing(lock, mine)
    verdict.delay = 1000
  end
  local newest = a.rank and not a.firm and job.state.newest
  if newest then -- the call that this one replaces need not wait for its turn to learn that
    if newest.token and newest.token ~= token then wake(job, newest.token, newest.waiter) end
    newest.token, newest.waiter = token, a.waiter
  end
  return verdict
end

local function grant()
  local fence = stamp()
  holder.fence, holder.epoch, holder.since, holder.beat, holder.doubt = fence, born, now, now, now + a.beat
  holder.cap = a.max_hold and now + a.max_hold
  holder.ends = math.min(now + a.ttl, holder.cap or math.huge)
  for i = #locks, 1, -1 do
    local seat = holder
    if i > 1 then
      seat = {}
      for name, value in pairs(holder) do seat[name] = value end
    end
    seat.limit = a.limits[i]
    if locks[i] == job then
      local past = job.state.run == token and job.run or a.gen and job.state.claims[a.gen] or {}
      seat.call, seat.gen, seat.stored, seat.copied = a.call, a.gen, a.stored, past.copied or has_copies or nil
      seat.lent, seat.merged, seat.horizon = past.lent, past.merged, past.horizon
      seat.shared = past.shared or (a.gen and a.gen ~= a.call and not a.retry) or nil
      job.state.run = token
      if a.gen then job.state.claims[a.gen] = nil end
      if outcome then redis.call('DEL', KEYS[extra + 2]) end
    end
    put(locks[i], token, seat)
  end
  return {kind = 'run', fence = fence, epoch = born}
end

local function decide()
  local verdict = job and screen()
  if verdict and verdict.kind ~= 'wait' then return verdict end
  local closed = not verdict and first_closed()
  if not (verdict or closed) then
    if not a.reserve then return grant() end
    for i = 1, #locks do reserve(i) end
    return {kind = 'ready'}
  end
  a.ticket = a.ticket or stamp()
  if closed and a.waiter then return line_up(closed) end
  for _, lock in ipairs(locks) do put(lock, token, false) end
  return verdict or {kind = 'wait', lock = closed, ending = locks[closed] == job and job.run and job.run.sealed or nil}
end

local verdict = decide()
verdict.ticket, verdict.grace = a.ticket, now < grace_ends or nil
if a.arrived then verdict.gen, verdict.rank = a.gen, a.rank end
save_all()
return cjson.encode(verdict)
