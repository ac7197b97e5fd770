-- Decides what becomes of a delivered message, and if it is to run, asks for its locks. The pool runs this before
-- each body. The main process runs it, with request.reserve, for a message that has to wait or may be a copy, and
-- again when that message is woken, unless it sends it straight to the pool (_wake_up_is_enough in line.py).
--   KEYS   the message's marker; its run's marker; the keys of its job (see open_job), which is its first lock;
--          the record and line of each other lock; the record and line of its task
--   args   holder, message; request: see _locks.lua; app_lease: under "wait", see _placeholders.lua;
--          cannot_follow: it was told to follow a run, but could not read the result, so it has to run itself
--   reply  a verdict, as verdicts.py defines it: 'granted', 'reserved' or 'wait', as for any holder; or 'follow',
--          'joined', 'copy', 'replaced', 'cancelled', 'timedout' or 'lost' if the message is not to run.
--          The main process acknowledges a 'joined' or a 'copy' itself, and sends the others to the pool.
--          'reassigned' means that it now belongs to a run whose marker is not among KEYS, and Store.deliver
--          asks again with that key.
--          With any verdict, `assigned` has the run name and the rank that the message has just been given,
--          and `hung` is from hung_job_report.
--include records lines placeholders locks runs call_order earlier_calls latest merging cancelled lock_wait

-- A message that has started this many times, and was cut off each time, fails with JobLost instead of running again.
-- Retries do not count, as each is a new message. The job itself is probably what kills its workers.
local MOST_TRIES = 3
-- A copy that block_copies.lua or time_out has blocked stands in no line, so nothing wakes it when the first delivery
-- ends. It is told to ask again after at most this many milliseconds.
local COPY_POLL_INTERVAL = 5000

local message_marker_key, run_marker_key = next_key(), next_key()
local job = open_job()
local locks = open_holder_locks(job)
job.run_marker_key, job.keep_only_if_awaited = run_marker_key, not message.policy.keeps_order
local request = args.request
request.is_retry = message.is_retry
local assigned, hung -- These two are added to the reply at the end, whatever the verdict.

-- Gives this delivery what save_turns.lua kept for its message, if anything: the ticket number from the marker, and
-- the reserved permits that have not lapsed yet, which move to this delivery's token. If the message also stood in a
-- later line, one of those permits has its position there, for join_line. A ticket number that the request has
-- already is kept. This is called whenever the message has a marker and is not dropped as a copy.
local function restore_given_back(marker)
  request.ticket = request.ticket or type(marker.ticket) == 'string' and string.match(marker.ticket, '^%d+$') or nil
  local kept_under = given_back_token(message.call)
  for i, lock in ipairs(locks) do
    local permit = permit_of(lock, kept_under)
    if permit then
      set_permit(lock, kept_under, false)
      permit.waiter = request.waiter or permit.waiter
      request.ticket_left, permit.ticket_left = permit.ticket_left or request.ticket_left, nil
      set_permit(lock, holder.token, permit)
      leave_line(lock, i, request) -- This delivery may be a copy that was already waiting in this line.
    end
  end
end

-- Does for a message that has arrived without a run what claim.lua and confirm.lua do for a caller. Returns
-- 'joined' if an existing run serves the message, or 'reassigned' if it has become a message of a run that is not
-- named after it. Returns nil if it has a run of its own, and the script can go on.
local function claim_on_arrival()
  message.run_name = message.call
  local verdict = assign_run(job)
  if verdict.kind == 'joined' then return verdict end
  message.run_name, message.rank, hung = verdict.run_name, verdict.rank, verdict.hung
  assigned = {run_name = message.run_name, rank = message.rank}
  confirm_claim(job, message.run_name, now)
  if message.run_name ~= message.call then return {kind = 'reassigned'} end
end

-- Decides what a message does about its run, which another of the run's messages may have started or ended. It is not
-- called for a retry, for a message with a rank, or with `cannot_follow`. Returns 'joined', 'follow', 'reassigned',
-- or 'wait' during a retry's countdown. It returns nil if the message is to ask for its locks: to run the job, or to
-- wait behind the active run and come here again when that has ended.
local function verdict_from_run(run)
  local fields = run.fields
  clear_id_if_revoked(job, run)
  if IS_PERMIT[run.state] or run.state == 'backoff' then
    -- The run is under way. A message whose outcome nobody needs (no `requires`) joins it and is dropped, if the run
    -- is trusted and not closing. Any other has to wait for the outcome, and sets `shared` (has followers) so that
    -- the run leaves a marker for it.
    local joins = not message.requires and run.state ~= 'closing' and is_trusted(fields)
    if joins then fields.merged = fields.merged or 1 else fields.shared = true end
    mark_run_changed(job, run)
    if joins then return {kind = 'joined', id = fields.id, trace = fields.trace} end
    if run.state == 'backoff' then return {kind = 'wait', cause = 'backoff', lasts = math.max(fields.due - now, 1)} end
  elseif run.state == 'done' then
    -- The run has ended. If the message cannot get from it what it requires, it runs the job again.
    if not message.requires then return {kind = 'joined', id = fields.id, trace = fields.trace} end
    if message.requires == 'outcome' and fields.succeeded then
      return {kind = 'follow', id = fields.id, trace = fields.trace}
    end
    if type(fields.error) == 'string' then
      return {kind = 'follow', id = fields.id, error = fields.error, trace = fields.trace}
    end
    if fields.readable then return {kind = 'follow', id = fields.id, must_read = true, trace = fields.trace} end
  else
    -- The message would start its run. But if another run of the job has started within min_interval, this run is
    -- dropped, and the message becomes a follower of that one.
    local recent = recent_run(job, now)
    if recent and recent.name ~= message.run_name then
      remove_claim_from_order(job, fields)
      apply_event(job, run, 'drop')
      assigned = {run_name = recent.name}
      return {kind = 'reassigned'}
    end
  end
end

-- Returns the verdict 'lost' if an earlier delivery of this message was cut off in its body, and the message is
-- not to run again; otherwise nil. As in plain Celery, it runs again under acks_late. It also does if calls were
-- merged into its run, since those have no message of their own, though not under "raise", "latest" or "restart",
-- where no caller was promised this run. In any case it starts at most MOST_TRIES times.
local function verdict_if_lost()
  local lost = lost_run(job, message.call)
  if not lost then return end
  local fields, policy = lost.fields, message.policy
  local has_joined_calls = fields.merged and not (policy.refuses or policy.replaces)
  if (message.acks_late or has_joined_calls) and fields.tries < MOST_TRIES then return end
  -- When the pool gets this verdict, it stores JobLost, unless the backend has the job's outcome already. `fails`
  -- makes keep_outcome.lua refuse any other outcome, in case the first worker is alive after all. The main process,
  -- which asks with `reserve`, stores nothing.
  fields.fails = fields.fails or not request.reserve or nil
  return {kind = 'lost', worker = fields.worker, tries = fields.tries}
end

-- Makes the checks that come before the locks: whether the message is a copy, was cancelled, has timed out, needs a
-- run, was replaced, can be served by a run, or was lost. Returns the verdict if one of them settles it, or nil if it
-- is to ask for its locks.
local function verdict_before_locks()
  local marker = read_marker(message_marker_key)
  -- A marker without `pending` says that the message is over, unless an earlier call can have had the same name. That
  -- is so for a message with no header, no eta and no delivery tag, which is named by its task id.
  if marker and not (marker.pending or message.name_may_repeat) then return {kind = 'copy'} end
  if marker then
    restore_given_back(marker)
    -- This is a second delivery, so the marker has to outlast the ack of either. Storing it anew drops `only_token`.
    if marker.only_token and marker.only_token ~= holder.token then
      update_pending_marker(message_marker_key, {}, now + message.marker_ttl)
    end
  elseif message.is_redelivered then
    -- The first delivery may still be waiting at a live worker. Whichever of the two finishes finds this marker,
    -- and so knows that its own marker has to outlast the ack, for the other delivery to see.
    leave_marker(message_marker_key, {pending = true, ends = now + message.marker_ttl})
  end
  -- If this very token holds the job's run, it is asking again because the reply to its grant was lost, and its
  -- body has not begun. It skips the other checks, but for a cancel since then. It is told again of any run and
  -- rank that it was given then.
  if job.state.run == holder.token then
    if permit_of(job, holder.token).cancelled then return {kind = 'cancelled'} end
    if message.unclaimed then
      local started = job.state.started or {}
      message.run_name, message.rank = started.gen or message.call, started.rank
      assigned = {run_name = message.run_name, rank = message.rank}
    end
    return request.reserve and {kind = 'reserved'} or nil
  end
  -- A lost run with this very token is a grant whose reply was lost, and which has lapsed since. No body was cut
  -- off, so it must not count as a loss.
  local lost = lost_run(job, message.call)
  if lost and lost.fields.token == holder.token then apply_event(job, lost, 'drop') end

  local active = active_run(job)
  if active and active.fields.call == message.call then
    -- Another delivery of this message is running. This one may now be the broker's only copy, so it is not
    -- dropped. It waits for the job's lock, and then finds either a marker or a lost run.
    active.fields.copied = true
    mark_run_changed(job, active)
    return
  end
  -- Another delivery has no permit, but is going to give the message its outcome: block_copies.lua says that its
  -- worker is alive, or time_out has told it to fail. `minder` is that delivery's token, and `minded_until` is when
  -- its block on copies ends.
  local is_blocked = marker and marker.minder ~= holder.token and is_storable_number(marker.minded_until)
    and now < marker.minded_until
  if is_blocked then
    return {kind = 'wait', cause = 'copy', lasts = math.min(marker.minded_until - now, COPY_POLL_INTERVAL)}
  end
  -- A cancel of a job is stored first in the record that its variants share, which is a variant's second lock. A
  -- cancelled message gets no marker here: the pool stores REVOKED, and runs finish.lua.
  if is_cancelled(job.revoked_key, message, holder.token, request.ticket, {job, message.variant and locks[2]}) then
    give_up_turn(job, false)
    return {kind = 'cancelled'}
  end
  -- The message has timed out at an earlier request, usually the main process's. It fails even if its locks are free.
  if marker and is_storable_number(marker.timed_out) then return time_out(job, message_marker_key, marker) end
  local verdict = message.unclaimed and claim_on_arrival()
  if verdict then return verdict end
  if message.rank then
    if is_replaced(job) then return {kind = 'replaced'} end
    request.ticket = request.ticket or inherited_ticket(job)
  elseif message.run_name and not (message.is_retry or args.cannot_follow) then
    verdict = verdict_from_run(find_run(job, message.run_name))
  end
  return verdict or verdict_if_lost()
end

-- Called when the holder has been granted its locks. It makes the job's permit the active run, and notes in the
-- state's `started` that this message has begun. `granted_before` is the active run as it was before this grant,
-- if that was this same token's, whose first reply was lost. The new permit then takes over what that one knew.
local function start_run(verdict, granted_before)
  local permit, lost = permit_of(job, holder.token), lost_run(job, message.call)
  local run = granted_before or find_run(job, message.run_name or message.call)
  permit.call, permit.gen, permit.stored = message.call, message.run_name, message.stores_result
  permit.stamps, permit.trace = message.stamps, message.trace
  if granted_before then run.state, permit.copied = 'none', granted_before.fields.copied end
  apply_event(job, run, 'start', permit)
  -- At a hard time limit, Celery stores the failure first and kills the child later. A child that gets its grant
  -- in between starts a run that is closing already.
  if job.state.failed and job.state.failed.token == holder.token then apply_event(job, run, 'close') end
  -- If a follower starts the run, the run's first message may still arrive, and will then have to follow. So the
  -- run is marked as having followers (`shared`), which makes finish.lua leave its marker.
  local is_follower = message.run_name ~= nil and message.run_name ~= message.call and not message.is_retry
  permit.shared = permit.shared or is_follower or nil
  if lost then
    -- The dead worker's permit said whether the run has followers (`shared`) and whether joined calls read its
    -- result (`lent`). That permit is gone, so both are assumed.
    permit.shared, permit.lent, permit.merged = true, true, permit.merged or lost.fields.merged
    verdict.dead_worker = lost.fields.worker
    remove_lost_run(job, message.call)
  end
  job.state.started = granted_before and job.state.started or {call = message.call, gen = message.run_name,
    id = message.id, merged = permit.merged, token = holder.token, worker = holder.worker, rank = message.rank,
    tries = lost and lost.fields.tries + 1 or 1, ends = permit.ends + message.marker_ttl}
  if message.rank then note_started_rank(job) end
end

-- Returns the message's order number if it has to keep to the order of its job's calls, and else nil. This may begin
-- that order. A claim that has no number yet draws one now, which puts it behind the others. It is nil under a policy
-- that does not merge calls, and for a message with neither a rank nor a claim.
local function take_order_number()
  local claim = job.state.claims[message.run_name or message.call]
  if not (job.order_key and (message.rank or claim) and join_or_begin_order(job, claim)) then return nil end
  if not order_number(claim) then claim.number = next_number() end
  return order_number(claim)
end

-- Like `acquire`, for a message that has this number in the order of its job's calls. While an earlier call is to run
-- first, it returns 'wait', and the message has no permit and no ticket with which it could block that call. At its
-- grant, a message with no rank leaves the order. One with a rank stays until finish.lua.
local function acquire_in_order(number)
  -- On the plain path, as on SQS, a message has no waiter, and waits by being published again with a countdown.
  -- Each turn would take seconds. So after its first wait it leaves the order, unless it has a rank: under
  -- "latest" it matters that the newest call runs last.
  if message.was_republished and not (request.waiter or message.rank) then
    remove_order_entry(job, number)
    return acquire(locks, request)
  end
  local verdict = wait_for_earlier_calls(job, number, request)
  if verdict then
    release(locks, request)
    return verdict
  end
  verdict = acquire(locks, request)
  local is_in_grace_period = verdict.cause == epoch_kind
  if verdict.kind == 'granted' and not message.rank then
    remove_order_entry(job, number)
  elseif verdict.kind == 'wait' and request.ticket_ttl and not is_in_grace_period then
    -- The message now waits in a lock's line, where it would not ask again until it is woken. But later calls take
    -- its entry for missing unless it asks once in a lease, so it is told to.
    verdict.lasts = math.min(verdict.lasts or message.ttl, message.ttl)
  end
  return verdict
end

-- Returns the verdict on the message: that of verdict_before_locks if there is one, and else the answer to its
-- request for locks, which lock_wait can turn into 'timedout'. At a grant it starts the run. It changes the records
-- only in memory, and the end of the script saves them. Lines, the call order and markers are written at once.
local function decide()
  local verdict = verdict_before_locks()
  if verdict then
    -- Three verdicts leave the holder its permits and its ticket. After 'follow' it has to run after all if it
    -- cannot read the result, after 'reassigned' it asks again at once, and after 'reserved' it is about to run.
    local may_still_run = verdict.kind == 'follow' or verdict.kind == 'reassigned' or verdict.kind == 'reserved'
    if not may_still_run then release(locks, request) end
    -- A worker may drop a joined message without running finish.lua. So if an earlier delivery of it was lost,
    -- that loss is removed here, and a marker that outlasts the ack (`copied`) says that the message is over.
    if verdict.kind == 'joined' and lost_run(job, message.call) then
      remove_lost_run(job, message.call)
      leave_marker(message_marker_key, {copied = true, ends = now + message.marker_ttl})
    end
    return verdict
  end
  if message.policy.keeps_order then request.ticket = put_placeholder(job, DELIVERED, request.ticket) end
  local active = active_run(job)
  local is_copy_of_active = active and active.fields.call == message.call
  local follows_active = active and message.run_name and active.name == message.run_name
  request.waits_for_outcome = is_copy_of_active or follows_active
  local number = not request.waits_for_outcome and take_order_number()
  verdict = number and acquire_in_order(number) or acquire(locks, request)
  if verdict.kind == 'granted' then
    start_run(verdict, job.state.run == holder.token and active or nil)
    if message.lock_wait then end_wait(message_marker_key) end
  elseif verdict.kind == 'wait' then
    if active and not verdict.cause then
      verdict.cause = is_copy_of_active and 'copy' or active.state == 'closing' and 'closing' or nil
    end
    if message.lock_wait then verdict = limit_wait(locks, message_marker_key, verdict, active) end
  end
  if verdict.kind == 'wait' and request.ticket_ttl then
    if message.rank then note_waiting_rank(job, request) end
    -- The message has no ticket in its job's line, so cancel.lua could not find its worker there to wake it.
    if verdict.lock ~= 1 then
      job.state.waiting_elsewhere = job.state.waiting_elsewhere or {}
      job.state.waiting_elsewhere[request.waiter] = true
    end
  end
  return verdict
end

local verdict = decide()
verdict.assigned, verdict.hung = assigned, verdict.hung or hung
advance_order(job)
advance_lines_and_save()
index_variant(job)
return cjson.encode(verdict)
