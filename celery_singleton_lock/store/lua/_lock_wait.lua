-- The option lock_wait, for deliver.lua: how long a message has waited for its locks, and how it times out.
-- deliver.lua also uses give_up_turn for a cancelled message. In these functions, `locks` are the records of the
-- holder's locks, of which `job` is the first, and `marker_key` is the key of the message's marker.

-- A message that waits behind a reserved permit of its own job asks again after this many milliseconds, because
-- nothing wakes it if that permit's message starts another run, and so its lock_wait begins.
local RESERVATION_POLL_INTERVAL = 1000

-- Keeps later calls from joining or waiting for a message that was cancelled or has timed out. finish.lua would do
-- that too, but only once the message has had a pool slot. This removes its entry in the call order and its
-- placeholder, but not its permits or tickets, which `release` does. For a cancel, its claim is withdrawn. For a
-- time-out (`keeps_run`), the claim stays for a lease without a task id, as autoretry_for may continue the run.
local function give_up_turn(job, keeps_run)
  local run_name = message.run_name or message.call
  local claim = job.state.claims[run_name]
  leave_order(job, claim)
  remove_placeholder(job)
  if not keeps_run then
    withdraw_claim(job, run_name, message.call, message.ttl)
  elseif claim and claim.call == message.call then
    clear_claim_id(job, run_of_claim(run_name, claim), message.ttl)
  end
end

-- The `only_token` for a marker that lock_wait is about to store. It is this delivery's token, unless the message has
-- a marker for another reason, which means that it may have a copy. Then it is nil.
local function token_if_only_delivery(marker_key)
  local old = read_marker(marker_key)
  return (not old or old.only_token == holder.token) and holder.token or nil
end

-- Returns the verdict 'timedout', and stores the time-out in the message's marker. limit_wait calls this when
-- lock_wait has passed, and deliver.lua again at each later request that finds such a marker. So the message fails
-- with LockUnavailable in the pool, even if its locks are free by then. `marker.timed_out` is the position of the
-- lock that it waited for, or 0. When the pool asks (no `reserve`), copies are also made to wait for a lease, so that
-- the message fails or is retried only once: `minder` is the one token that need not wait, and `minded_until` the end
-- of that lease.
local function time_out(job, marker_key, marker)
  give_up_turn(job, true)
  leave_marker(marker_key, {pending = true, ends = now + message.marker_ttl, timed_out = marker.timed_out,
    timed_out_cause = marker.timed_out_cause, minder = not args.request.reserve and holder.token or nil,
    minded_until = not args.request.reserve and now + message.ttl or nil, only_token = token_if_only_delivery(marker_key)})
  return {kind = 'timedout', lock = marker.timed_out, cause = marker.timed_out_cause}
end

-- Whether the lock that the verdict names will be released shortly, so that limit_wait allows at least a lease for
-- it. That is so if a holder of the lock is closing (`sealed`), or has sent this message: as its retry, as the next
-- step of its workflow, or as a call of its own task. It is also so if the job's `active` run was cancelled, or is
-- being stopped for this call under "restart". It is never so for a pause, a rate, or a wait for earlier calls.
local function is_about_to_be_free(locks, verdict, active)
  if verdict.cause == 'paused' or verdict.cause == 'rate' or not verdict.lock then return false end
  if verdict.lock == 1 and active and (message.policy.restarts or active.fields.cancelled) then return true end
  for _, permit in pairs(all_permits(locks[verdict.lock])) do
    if permit and permit.fence then
      local has_sent_it = permit.id and (permit.id == message.id or permit.id == message.parent)
      local comes_after_it = message.is_retry or message.is_step or permit.task == holder.task
      if permit.sealed or has_sent_it and comes_after_it then return true end
    end
  end
  return false
end

-- Whether all that is in the way is another message of the job that waits for a pool slot, under a policy that
-- merges calls. This message usually follows that one, or has replaced it.
local function is_behind_unstarted_message(job, verdict)
  if not message.policy.merges or verdict.lock ~= 1 or verdict.cause then return false end
  for _, permit in pairs(all_permits(job)) do
    if permit and permit.fence then return false end
  end
  return true
end

-- Applies lock_wait to the verdict 'wait'. If that time has passed, it frees the holder's permits and tickets and
-- returns 'timedout'. Otherwise it returns the same verdict, whose `lasts` then has the message ask again by its
-- deadline. The time runs from `waits_since` in the message's marker, which all of its deliveries share. Pauses, a
-- lock's rate and earlier calls count. A grace period, min_interval and a wait for the active run's outcome neither
-- start that clock nor time out, but they do not stop a clock that has started. Nor does a wait behind an unstarted
-- message of the job start it.
local function limit_wait(locks, marker_key, verdict, active)
  local job, request, awaited = locks[1], args.request, locks[verdict.lock or 0]
  local is_for_min_interval = verdict.cause == 'rate' and (awaited == job or awaited == job.order_record)
  if request.waits_for_outcome or verdict.cause == epoch_kind or is_for_min_interval then return verdict end
  local marker = read_marker(marker_key) or {}
  local is_counting = marker.pending and is_storable_number(marker.waits_since)
  if not is_counting and is_behind_unstarted_message(job, verdict) then
    verdict.lasts = RESERVATION_POLL_INTERVAL
    return verdict
  end
  local waits_since = is_counting and marker.waits_since or now
  -- Even with a lock_wait of 0, a job must not fail because the last holder is just releasing. It gets a lease.
  local limit = is_about_to_be_free(locks, verdict, active) and math.max(message.lock_wait, message.ttl) or message.lock_wait
  local left = waits_since + limit - now
  if left <= 0 then
    release(locks, request)
    return time_out(job, marker_key, {timed_out = verdict.lock or 0, timed_out_cause = verdict.cause})
  end
  if not is_counting then
    leave_marker(marker_key, {pending = true, waits_since = now, ends = now + limit + message.marker_ttl,
      only_token = token_if_only_delivery(marker_key)})
  end
  verdict.lasts = math.min(verdict.lasts or left, left)
  return verdict
end

-- Removes `waits_since` from the message's marker, and leaves the rest. deliver.lua calls this at a grant under
-- lock_wait, but not at a reservation. If the message is delivered again, as after its worker's death, it then has
-- its whole lock_wait anew.
local function end_wait(marker_key)
  local marker = read_marker(marker_key)
  if not (marker and marker.waits_since) then return end
  marker.waits_since = nil
  leave_marker(marker_key, marker)
end
