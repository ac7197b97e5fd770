-- Ends a message's part in its run, frees its holder's locks, and wakes who is next. The pool runs this after
-- each attempt that did not go back to wait, unless keep_outcome.lua has refused its outcome. The main process runs
-- it for a message that never ran, whose child died or that Celery has given up on, a caller for a message that it
-- could not publish, and a spanned workflow when it ends.
--   KEYS  as for deliver.lua. Without a holder, they end with the job's
--   args  message; outcome: a key of OUTCOMES;
--         holder and request: these are left out if no permit is to be freed, as when a body may still be running;
--         followable: followers may take this outcome for their own; readable: they can read it from the backend;
--         error: the exception of a failed run, as JSON, if they cannot read it from the backend
--include records lines placeholders locks runs call_order earlier_calls cancelled

-- For each outcome: `event` is applied to the run, if this message is the one that runs it. With `is_over`, the
-- message gets a marker, so that a copy of it is dropped. With `comes_back`, the broker is going to deliver the
-- message again, so it keeps its turn.
local OUTCOMES = {
  succeeded = {event = 'finish', is_over = true},
  failed    = {event = 'finish', is_over = true},
  ignored   = {event = 'finish', is_over = true}, -- The body raised Ignore, as replace() does.
  -- The message is over, but has no outcome for a follower to take: it was merged, retried or revoked, say.
  discarded = {event = 'drop', is_over = true},
  cancelled = {event = 'drop', is_over = true}, -- The pool has dropped it, before, during or after its body.
  -- The message may never arrive, as its publish failed or the broker may drop it; or it belongs to another job.
  withdrawn = {event = 'drop'},
  requeued  = {event = 'drop', comes_back = true}, -- The body raised Reject with requeue, under acks_late.
  died      = {event = 'die', comes_back = true}, -- The body was cut off, as by the death of its process.
}
local outcome = OUTCOMES[args.outcome]

local message_marker_key, run_marker_key = next_key(), next_key()
local job = open_job()
local state = job.state

-- Stores what later calls and followers need to know of the run in this permit, which has just ended. Unless it
-- failed, the run becomes the job's `recent` for min_interval. It leaves a run marker only if someone may look
-- for one: it has followers (`shared`), a joined call may read its result (`lent`), or it is `recent`.
local function record_ended_run(permit)
  if message.min_interval and args.outcome ~= 'failed' then
    local recent = set_recent_run(job, permit, message.min_interval)
    recent.stored, recent.finished = permit.stored and args.outcome == 'succeeded', true
  end
  local is_recent = state.recent and state.recent.gen == permit.gen -- `gen` is the run's name.
  if permit.shared or permit.lent or is_recent then
    -- The marker has to outlast the due time of the last follower (`horizon`), and the end of min_interval.
    local needed_until = math.max(now, permit.horizon or 0, state.recent and state.recent.ends or 0)
    leave_marker(run_marker_key, {id = permit.id, lent = permit.lent, trace = permit.trace,
      ends = needed_until + message.marker_ttl, readable = args.followable and args.readable,
      succeeded = args.followable and args.outcome == 'succeeded',
      error = permit.shared and args.followable and args.error or nil})
  end
end

write_even_if_full()
local run_name = message.run_name or message.call
local claim = state.claims[run_name]
-- A message that comes back keeps its entry in the call order. The exception is one that has a claim but no rank:
-- only that claim has its order number, and is withdrawn below, so the message could not find its entry again.
if not outcome.comes_back or claim and not message.rank then leave_order(job, claim) end
advance_order(job)
withdraw_claim(job, run_name, message.call, message.ttl)
if not outcome.comes_back then remove_placeholder(job) end

-- `permit` is set only if the active run is this message's, and this holder's if there is one. A copy, a follower
-- or a holder whose lease has lapsed must not end the run of another delivery.
local run = active_run(job)
local is_own_run = run and run.fields.call == message.call and (not holder or state.run == holder.token)
local permit = is_own_run and run.fields
-- A body that has replaced itself with a spanned workflow ends as 'ignored', or as 'died' if it was cut off just
-- then. Its run and its locks stay until the workflow's end runs this script again, or max_hold has passed.
local workflow_goes_on = permit and run.state == 'spanning' and (args.outcome == 'ignored' or args.outcome == 'died')
if workflow_goes_on then
  if outcome.is_over then state.started = nil end
elseif permit then
  -- A cancelled run serves no follower and no later call, even if its body has ended before it could be stopped.
  apply_event(job, run, permit.cancelled and 'drop' or outcome.event)
  -- mark_closing.lua may have made this run (`gen` is its name) the recent one. The final outcome decides anew.
  if state.recent and state.recent.gen == permit.gen then state.recent = nil end
  if run.state == 'done' and permit.gen then record_ended_run(permit) end
end
if outcome.event ~= 'die' then remove_lost_run(job, message.call) end
if state.failed and state.failed.call == message.call then state.failed = nil end
-- With no claim and no placeholder (`expected`) left, cancel.lua needs no list of the job's waiting processes.
if not (next(state.claims) or state.expected) then state.waiting_elsewhere = nil end
-- The marker below keeps a copy of a cancelled message from running, so the cancel's notes of its name and its token
-- are removed, and so is UNSENT_STEP. The other notes of its task id stay, because another message may have that id:
-- a retry, or a second call.
if args.outcome == 'cancelled' then
  redis.pcall('ZREM', job.revoked_key, CANCELLED .. message.call, CANCELLED .. holder.token, UNSENT_STEP .. (message.id or ''))
end

-- The worker may yet die before it acknowledges the message, and this marker then keeps the next delivery from
-- running. After the ack the worker usually deletes it with delete_markers.lua, unless it has `copied`. That is set
-- if a second delivery may exist: one was seen during the run, or the message had a marker already, other than
-- one that only this delivery's lock_wait has made (`only_token`).
if outcome.is_over then
  local may_have_a_copy = permit and permit.copied
    or redis.call('EXISTS', message_marker_key) == 1 and not (read_marker(message_marker_key) or {}).only_token
  leave_marker(message_marker_key, {copied = may_have_a_copy or nil, ends = now + message.marker_ttl})
end

if holder and not workflow_goes_on then
  release(open_holder_locks(job), args.request)
  if state.run == holder.token then state.run = nil end
end
advance_lines_and_save()
index_variant(job)
return ''
