-- Decides what becomes of a delivered message. If it is to run, it asks for its locks.
--   KEYS   the message's marker, its run's marker; the job's (see open_job), which is its first lock;
--          record and line of each other lock, and of its task (see open_task)
--   args   holder, bid, message; alone: it cannot use the result of the run that it was told to follow
--   reply  'granted', 'reserved' or 'wait', as for any holder; 'follow', 'joined', 'copy', 'replaced'
--          or 'lost' if it is not to run; 'moved' if it must ask again, as a message of another run.
--          `placed` has the run and the rank of a message that has just been given them.
--include records lines placeholders locks runs call_order awaiting_order latest calls

-- A job that has lost its worker this often is likely the cause.
local MOST_TRIES = 3
-- Nobody wakes a copy that stands in no line, so it asks this often.
local COPY_PAUSE = 5000

local own_marker, run_marker = next_key(), next_key()
local job = open_job()
local locks = open_own_locks(job)
job.marker, job.passing = run_marker, not message.policy.keeps_order
local bid, placed, hung = args.bid, nil, nil

-- A message that was given back finds its number, and the permits that were reserved for it.
local function take_up_place(marker)
  bid.ticket = bid.ticket or type(marker.ticket) == 'string' and string.match(marker.ticket, '^%d+$') or nil
  for i, lock in ipairs(locks) do
    local permit = permit_of(lock, traveller(message.call))
    if permit then
      put(lock, traveller(message.call), false)
      permit.waiter = bid.waiter or permit.waiter
      bid.ticket_left, permit.ticket_left = permit.ticket_left or bid.ticket_left, nil
      put(lock, holder.token, permit)
      leave_line(lock, i, bid)
    end
  end
end

-- Gives a message that made no claim its run. That can be a verdict.
local function place_now()
  message.gen = message.call
  local verdict = place(job)
  if verdict.kind == 'joined' then return verdict end
  message.gen, message.rank, hung = verdict.gen, verdict.rank, verdict.hung
  placed = {gen = message.gen, rank = message.rank}
  confirm(job, message.gen, now)
  if message.gen ~= message.call then return {kind = 'moved'} end -- That run's marker is not among KEYS.
end

-- What a message does about a run that another message has taken forward. Nil means that it is to
-- take the job's lock: to run, or to learn the outcome when its turn comes.
local function follow(run)
  local facts = run.facts
  heed_revoke(job, run)
  if IS_PERMIT[run.state] or run.state == 'backoff' then
    local joins = not message.wants and run.state ~= 'closing' and is_certain(facts)
    if joins then facts.merged = facts.merged or 1 else facts.shared = true end
    touch(job, run)
    if joins then return {kind = 'joined', id = facts.id, trace = facts.trace} end
    if run.state == 'backoff' then return {kind = 'wait', cause = 'backoff', lasts = math.max(facts.due - now, 1)} end
  elseif run.state == 'done' then
    if not message.wants then return {kind = 'joined', id = facts.id, trace = facts.trace} end
    if message.wants == 'outcome' and facts.succeeded then return {kind = 'follow', id = facts.id, trace = facts.trace} end
    if facts.readable then return {kind = 'follow', id = facts.id, must_read = true, trace = facts.trace} end
  else -- It would start a run. It may have fallen due within the min_interval of another.
    local recent = recent_run(job, now)
    if recent and recent.gen ~= message.gen then
      drop_place(job, facts)
      move(job, run, 'drop')
      placed = {gen = recent.gen}
      return {kind = 'moved'}
    end
  end
end

-- The message had started, and its worker died. Plain Celery runs it again only under acks_late, but
-- calls that joined it sent no message of their own, and are owed a run.
local function fail_if_lost()
  local lost = lost_run(job, message.call)
  if not lost then return end
  local facts, policy = lost.facts, message.policy
  local is_owed = message.acks_late or facts.merged and not (policy.refuses or policy.replaces)
  if is_owed and facts.tries < MOST_TRIES then return end
  facts.fails = facts.fails or not bid.reserve or nil
  return {kind = 'lost', worker = facts.worker, tries = facts.tries}
end

-- A verdict if the message is not to ask for its locks.
local function screen()
  local marker = read_marker(own_marker)
  if marker and not (marker.pending or message.name_may_repeat) then return {kind = 'copy'} end
  if marker then
    take_up_place(marker)
  elseif message.is_redelivered then -- The first delivery may be waiting too, and must hear of this one.
    leave_marker(own_marker, {pending = true, ends = now + message.memory})
  end
  -- If this very token has started the run, the reply that said so was lost, and no body has begun.
  if job.state.run == holder.token then
    if message.unclaimed then
      local started = job.state.started or {}
      message.gen, message.rank = started.gen or message.call, started.rank
      placed = {gen = message.gen, rank = message.rank}
    end
    return bid.reserve and {kind = 'reserved'} or nil
  end
  local lost = lost_run(job, message.call)
  if lost and lost.facts.token == holder.token then move(job, lost, 'drop') end

  local seated = seated_run(job)
  if seated and seated.facts.call == message.call then
    -- The broker may hold no other copy now, so this one waits to see whether the first dies.
    seated.facts.copied = true
    touch(job, seated)
    return
  end
  -- The first delivery has lost its permit, but its worker is alive, and will give the outcome.
  if marker and marker.minder ~= holder.token and is_number(marker.minded_until) and now < marker.minded_until then
    return {kind = 'wait', cause = 'copy', lasts = math.min(marker.minded_until - now, COPY_PAUSE)}
  end
  local verdict = message.unclaimed and place_now()
  if verdict then return verdict end
  if message.rank then
    if is_replaced(job) then return {kind = 'replaced'} end
    bid.ticket = bid.ticket or inherited_ticket(job)
  elseif message.gen and not (message.is_retry or args.alone) then
    verdict = follow(find_run(job, message.gen))
  end
  return verdict or fail_if_lost()
end

-- The holder has the job's permit. That permit becomes the run.
local function start(verdict, earlier)
  local permit, lost = permit_of(job, holder.token), lost_run(job, message.call)
  local run = earlier or find_run(job, message.gen or message.call)
  permit.call, permit.gen, permit.stored, permit.stamps = message.call, message.gen, message.stores, message.stamps
  permit.trace = message.trace
  if earlier then run.state, permit.copied = 'none', earlier.facts.copied end
  move(job, run, 'start', permit)
  -- If this message is not the run's first, that one is a follower now.
  permit.shared = permit.shared or message.gen ~= nil and message.gen ~= message.call and not message.is_retry or nil
  if lost then -- What the run knew of its followers went with its permit.
    permit.shared, permit.lent, permit.merged = true, true, permit.merged or lost.facts.merged
    verdict.dead_worker = lost.facts.worker
    forget_loss(job, message.call)
  end
  job.state.started = earlier and job.state.started or {call = message.call, gen = message.gen, id = message.id,
    merged = permit.merged, token = holder.token, worker = holder.worker, tries = lost and lost.facts.tries + 1 or 1,
    rank = message.rank, ends = permit.ends + message.memory}
  if message.rank then note_served(job) end
end

-- The number of the message's place among its job's calls, if it has to keep to their order.
local function number_in_order()
  local claim = job.state.claims[message.gen or message.call]
  if not (job.order and (message.rank or claim) and joins_order(job, claim)) then return nil end
  if not place_number(claim) then claim.number = next_number() end
  return place_number(claim)
end

-- Asks for the locks, once the calls before this one have run.
local function acquire_in_order(number)
  -- On a broker such as SQS no waiter holds the message, so each turn would take seconds. Only "latest" is worth that.
  if message.was_put_off and not (bid.waiter or message.rank) then
    remove_place(job, number)
    return acquire(locks, bid)
  end
  local verdict = wait_for_earlier_calls(job, number, bid)
  if verdict then
    release(locks, bid)
    return verdict
  end
  verdict = acquire(locks, bid)
  if verdict.kind == 'granted' and not message.rank then
    remove_place(job, number)
  elseif verdict.kind == 'wait' and bid.ticket_ttl and verdict.cause ~= past then
    -- The calls behind it can tell that it is alive only if it keeps asking.
    verdict.lasts = math.min(verdict.lasts or message.ttl, message.ttl)
  end
  return verdict
end

local function decide()
  local verdict = screen()
  if verdict then
    -- A follower keeps its permits until it has read the result, as it may have to run after all.
    if verdict.kind ~= 'follow' and verdict.kind ~= 'moved' and verdict.kind ~= 'reserved' then release(locks, bid) end
    if verdict.kind == 'joined' and lost_run(job, message.call) then -- No finish.lua need follow.
      forget_loss(job, message.call)
      leave_marker(own_marker, {copied = true, ends = now + message.memory})
    end
    return verdict
  end
  if message.policy.keeps_order then bid.ticket = keep_turn(job, SEEN, bid.ticket) end
  local seated = seated_run(job)
  bid.rides = seated and (seated.facts.call == message.call or message.gen and seated.gen == message.gen)
  local number = not bid.rides and number_in_order()
  verdict = number and acquire_in_order(number) or acquire(locks, bid)
  if verdict.kind == 'granted' then
    start(verdict, job.state.run == holder.token and seated or nil)
  elseif verdict.kind == 'wait' then
    if message.rank and bid.ticket_ttl then note_waiting(job, bid) end
    if seated and not verdict.cause then
      verdict.cause = seated.facts.call == message.call and 'copy' or seated.state == 'closing' and 'closing' or nil
    end
  end
  return verdict
end

local verdict = decide()
verdict.placed, verdict.hung = placed, verdict.hung or hung
move_order(job)
save_all()
index_variant(job)
return cjson.encode(verdict)
