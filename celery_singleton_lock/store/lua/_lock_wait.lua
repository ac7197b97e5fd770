-- lock_wait, for deliver.lua: how long a message has waited for its locks, and how it gives up. In these functions,
-- `locks` are the records of the holder's locks, of which `job` is the first, and `marker_key` is the message's marker.

-- For a message that is not going to start, which may have to wait for a pool slot to be ended. Later calls neither
-- join it nor wait for it meanwhile. Its claim stays, without a task id, if `keeps_run`: a retry may continue that.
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

-- Returns the verdict 'timedout' for a message whose lock_wait has passed, and stores its marker, which says so. The
-- message fails in the pool, and by that marker it does so even if its locks are free by then. Once the pool has been
-- told, a copy of the message is blocked as by block_copies.lua, so that the message fails, or is retried, only once.
local function time_out(job, marker_key, marker)
  give_up_turn(job, true)
  leave_marker(marker_key, {pending = true, ends = now + message.marker_ttl, timed_out = marker.timed_out,
    timed_out_cause = marker.timed_out_cause, minder = not args.request.reserve and holder.token or nil,
    minded_until = not args.request.reserve and now + message.ttl or nil})
  return {kind = 'timedout', lock = marker.timed_out, cause = marker.timed_out_cause}
end

-- Whether the holder of the awaited lock is about to release it without any help: it has only to store its result,
-- it is being stopped for this call, or it has sent this message, as its retry or as the next step of its workflow.
local function is_about_to_be_free(locks, verdict, active)
  if verdict.cause == 'closing' and verdict.lock == 1 then return true end
  if verdict.cause == 'paused' or verdict.cause == 'rate' or not verdict.lock then return false end
  if verdict.lock == 1 and active and (message.policy.restarts or active.fields.cancelled) then return true end
  for _, permit in pairs((message.is_retry or message.is_step) and all_permits(locks[verdict.lock]) or {}) do
    local has_sent_it = permit and permit.id and (permit.id == message.id or permit.id == message.parent)
    if has_sent_it and permit.fence then return true end
  end
  return false
end

-- Applies lock_wait to the verdict 'wait'. Returns 'timedout' if that time has passed, and otherwise the same verdict,
-- which then says to ask again when it has. The wait is counted from `waits_since` in the message's marker, which all
-- of its deliveries share. A wait for Redis, for min_interval or for another delivery's outcome is no wait for a lock.
local function limit_wait(locks, marker_key, verdict, active)
  local job, request, awaited = locks[1], args.request, locks[verdict.lock or 0]
  local is_for_min_interval = verdict.cause == 'rate' and (awaited == job or awaited == job.order_record)
  if request.waits_for_outcome or verdict.cause == epoch_kind or is_for_min_interval then return verdict end
  local marker = read_marker(marker_key) or {}
  local is_counting = marker.pending and is_storable_number(marker.waits_since)
  local waits_since = is_counting and marker.waits_since or now
  -- Even with a lock_wait of 0, a job must not fail for the moment that a hand-off takes.
  local limit = is_about_to_be_free(locks, verdict, active) and math.max(message.lock_wait, message.ttl) or message.lock_wait
  local left = waits_since + limit - now
  if left <= 0 then
    release(locks, request)
    return time_out(job, marker_key, {timed_out = verdict.lock or 0, timed_out_cause = verdict.cause})
  end
  if not is_counting then
    leave_marker(marker_key, {pending = true, waits_since = now, ends = now + limit + message.marker_ttl})
  end
  verdict.lasts = math.min(verdict.lasts or left, left)
  return verdict
end

-- Called at a grant under lock_wait. If the message is delivered again, as after its worker's death, its wait for its
-- locks is then counted anew.
local function end_wait(marker_key)
  local marker = read_marker(marker_key)
  if not (marker and marker.waits_since) then return end
  marker.waits_since = nil
  leave_marker(marker_key, marker)
end
