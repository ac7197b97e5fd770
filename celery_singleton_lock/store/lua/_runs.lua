-- The run's state machine. A run is one intended execution of a job, with its retries. It keeps track of the
-- calls that were merged into it, its followers and its result. In memory a run is a table of:
--   state   one of those in transitions_from. It is not stored, but worked out from where the run is stored
--   name    the name of its first message, which is stored as `gen`
--   fields  the stored table itself: a claim, a permit, a marker or an entry of `lost`. See _format.lua
--include markers

-- The events that a state accepts, each with the state that it leads to. apply_event ignores any other. This is a
-- function and not one table, because Redis would build all of that table's rows for each script that it runs.
-- read_records.lua passes the states' names to admin.py, which has to know each, and shows them to users.
local function transitions_from(state)
  if state == 'none' then
    -- Nothing is stored about the run.
    return {call = 'unsure', retry = 'backoff', start = 'running'}
  elseif state == 'unsure' then
    -- A claim whose message may not be on the broker: it is still being published, is overdue, or was revoked.
    return {confirm = 'queued', retry = 'backoff', start = 'running', clear_id = 'unsure', drop = 'none'}
  elseif state == 'queued' then
    -- A claim whose message is on the broker.
    return {confirm = 'queued', retry = 'backoff', start = 'running', clear_id = 'unsure', drop = 'none'}
  elseif state == 'backoff' then
    -- A claim for a retry of the run.
    return {confirm = 'backoff', retry = 'backoff', start = 'running', clear_id = 'unsure', drop = 'none'}
  elseif state == 'running' then
    -- The job's held permit, while the body runs.
    return {span = 'spanning', close = 'closing', retry = 'backoff', finish = 'done', drop = 'none', die = 'lost'}
  elseif state == 'spanning' then
    -- The job's held permit, once the body has replaced itself with a workflow that it spans.
    return {close = 'closing', retry = 'backoff', finish = 'done', drop = 'none'}
  elseif state == 'closing' then
    -- The job's held permit, once the body has ended and Celery is about to show its outcome.
    return {close = 'closing', retry = 'backoff', finish = 'done', drop = 'none', die = 'lost'}
  elseif state == 'done' then
    -- The run has ended. It has a marker if followers may come, and is the state's `recent` during min_interval.
    return {retry = 'backoff', start = 'running'}
  elseif state == 'lost' then
    -- The run's worker died. It is an entry of the state's `lost` until the broker delivers its message again.
    return {retry = 'backoff', start = 'running', drop = 'none'}
  end
end

-- The states in which a run is stored as a claim, and those in which it is stored in the job's permit. The other
-- three are in neither: 'lost' is an entry of the state's `lost`, 'done' a marker or `recent`, and 'none' nothing.
local IS_CLAIM = {unsure = true, queued = true, backoff = true}
local IS_PERMIT = {running = true, spanning = true, closing = true}

-- Whether a call may join this claim or permit, and send no message of its own. It must have a task id to give
-- to the call. It must be of this epoch, as one that a failover brought back may have ended long ago. And its
-- message or its heartbeat must not be overdue: `doubt` is the time until which it is trusted. This is not the
-- whole test: is_revoked is separate, and is_sure_to_serve in _merging.lua asks for more.
local function is_trusted(fields)
  return fields.id and fields.epoch == epoch_start and now < fields.doubt
end

-- The run that a claim stands for. It is in 'backoff' if the claim is for a retry, and else 'queued' or
-- 'unsure', by whether the claim is trusted.
local function run_of_claim(name, claim)
  local state = claim.kind == 'retry' and 'backoff' or is_trusted(claim) and 'queued' or 'unsure'
  return {state = state, name = name, fields = claim}
end

-- The run that holds the job's permit, in the state 'running', 'spanning' or 'closing' (stored as `sealed`).
-- It is nil if no message holds the job; a direct call's permit is no run. The state's `run` has its token.
-- Under a policy that does not merge calls, the run has no name (`gen`).
local function active_run(job)
  local permit = job.state.run and permit_of(job, job.state.run)
  if not permit then return nil end
  local state = permit.sealed and 'closing' or permit.workflow and 'spanning' or 'running'
  return {state = state, name = permit.gen, fields = permit}
end

-- The run that the message of this name had started when its worker died, or nil if there is none. The worker may
-- in fact be alive: a run is also lost if only its child died, its lease lapsed, or an operator freed it.
local function lost_run(job, message_name)
  local lost = job.state.lost and job.state.lost[message_name]
  return lost and {state = 'lost', name = lost.gen, fields = lost}
end

-- Finds the run of this name, which this script's message belongs to. It looks for a claim, then at the job's
-- permit, then for the run's marker if the script has that key, and last for a loss of this very message. If
-- there is none, the run's state is 'none'. The claim comes first because a body that retries makes a claim
-- while it still holds the permit, and the run goes on with the retry.
local function find_run(job, name)
  local claim, active = job.state.claims[name], active_run(job)
  if claim then return run_of_claim(name, claim) end
  if active and active.name == name then return active end
  local marker = job.run_marker_key and read_marker(job.run_marker_key)
  if marker and type(marker.id) == 'string' then return {state = 'done', name = name, fields = marker} end
  return lost_run(job, message.call) or {state = 'none', name = name, fields = {}}
end

-- Call this after changing a run's fields. A claim is saved with the state anyway, but a permit is saved only
-- if it is marked as changed. This also copies the count of merged calls to the state's `started`, which outlasts
-- the permit: if the worker dies, that count shows that other calls depend on the run.
local function mark_run_changed(job, run)
  if not IS_PERMIT[run.state] then return end
  job.changed[job.state.run] = true
  local started = job.state.started
  if started then started.merged = run.fields.merged or started.merged end
end

-- Notes that the message which had started was cut off: it moves the state's `started` into `lost`, under the
-- message's name (`call`). The next delivery of that message finds it there, and runs again or fails with JobLost,
-- as verdict_if_lost in deliver.lua decides.
local function add_lost_run(job)
  local state = job.state
  state.lost = state.lost or {}
  state.lost[state.started.call], state.started = state.started, nil
end

-- Removes the entry of the state's `lost` for the message of this name, if there is one.
local function remove_lost_run(job, message_name)
  local lost = job.state.lost
  if not lost then return end
  lost[message_name] = nil
  job.state.lost = next(lost) and lost
end

-- Moves a run to the state that transitions_from gives for this event, and updates the job's record in memory to
-- match. Returns false, and changes nothing, if the run's state does not accept the event. `new_fields` is for
-- an event after which the run is stored as another table: a new claim, or the permit of a run that starts. No
-- event frees a permit, leaves a run's marker or sets `recent`: finish.lua does those itself.
local function apply_event(job, run, event, new_fields)
  local state, from, to = job.state, run.state, transitions_from(run.state)[event]
  if not to then return false end
  if new_fields and from ~= 'done' then
    -- The run still has to serve its merged calls. So it keeps their count, whether it has followers (`shared`),
    -- when the last of those falls due (`horizon`), and whether a joined call may read its result (`lent`).
    local old = run.fields
    new_fields.merged, new_fields.lent = old.merged, old.lent
    new_fields.shared, new_fields.horizon = old.shared, old.horizon
  end

  if IS_CLAIM[from] then
    state.claims[run.name] = nil
  elseif from == 'lost' then
    remove_lost_run(job, run.fields.call)
  elseif from == 'done' and to == 'running' then
    redis.call('DEL', job.run_marker_key) -- The run starts again, so its followers must wait for the new outcome.
  elseif to == 'spanning' then
    run.fields.workflow = true
  elseif IS_PERMIT[from] then
    -- The body has ended. Only `release` in _locks.lua frees the permit, which may be in a later script. Until
    -- then `sealed` marks the run as closing, so that no call joins it.
    run.fields.sealed = true
    mark_run_changed(job, run)
    if to == 'lost' and state.started then add_lost_run(job) end
    -- After 'close' or 'retry' the message is not over, and its worker can still die. So `started` stays.
    if to ~= 'closing' and to ~= 'backoff' then state.started = nil end
  end

  run.state, run.fields = to, new_fields or run.fields
  if IS_CLAIM[to] then state.claims[run.name] = run.fields end
  if to == 'running' then state.run = holder.token end
  return true
end

-- Stores the run in this permit as the state's `recent`, and returns that table. Calls then join the run although it
-- has ended, until min_interval has passed since its start. mark_closing.lua and finish.lua call this. It does not
-- check the policy: message.min_interval is set only under "join" and "raise".
local function set_recent_run(job, permit, min_interval)
  job.state.recent = {id = permit.id, gen = permit.gen, stored = permit.stored, trace = permit.trace,
    ends = permit.since + min_interval}
  return job.state.recent
end

-- Prepares an opened record for this file's functions, and returns it. No script runs when a time passes, so this
-- applies what has happened since the last one: claims have expired, a retry has become overdue, the active run's
-- lease has lapsed, or `lost`, `recent`, `failed`, the rank state (`newest`) or a cancel have expired. It changes the
-- record only in memory, so a script that just reads can call it too.
local function prepare_job(job)
  local state = job.state
  job.is_job, state.claims = true, state.claims or {}
  for name, claim in pairs(state.claims) do
    -- A claim of an earlier epoch came back with a snapshot or a replica, and its message may have run since.
    if claim.ends <= now or claim.epoch ~= epoch_start then
      apply_event(job, run_of_claim(name, claim), 'drop')
    elseif claim.kind == 'retry' and claim.doubt <= now then
      -- The retry's message is overdue (`doubt` has passed), and may be lost. As an ordinary claim the run is
      -- 'unsure', so that a follower can start it instead of waiting for the retry.
      claim.kind = 'now'
    end
  end
  local active = active_run(job)
  -- A message has started, but no longer holds the job: its lease has lapsed, or an operator has freed it. That
  -- is the event 'die', but apply_event cannot be used, because the permit that stored the run is gone.
  if state.started and not (active and active.fields.call == state.started.call) then add_lost_run(job) end
  if not active then state.run = nil end
  for message_name, lost in pairs(state.lost or {}) do
    if lost.ends <= now then remove_lost_run(job, message_name) end
  end
  if state.recent and state.recent.ends <= now then state.recent = nil end
  if state.newest and state.newest.ends <= now then state.newest = nil end
  if state.cancelled and state.cancelled.ends <= now then state.cancelled = nil end
  if state.failed and state.failed.ends <= now then state.failed = nil end
  return job
end

-- Opens the job of this script's message. It takes the keys that Message.job_keys lists, in this order:
--   the set of revoked ids
--   if the message is a variant, the index of its job's variants
--   the job's record and line. A variant has its own
--   if the policy merges calls, the key that keeps their order: see _call_order.lua
--   if the message is a variant that must not run beside the others, the record and line that they all share
local function open_job()
  local revoked_key = next_key()
  local variants_key = message.variant and next_key()
  local job = prepare_job(open_next_records(1)[1])
  job.revoked_key, job.variants_key = revoked_key, variants_key
  if message.policy.merges then
    job.order_key = next_key()
    job.order_record = message.variants_exclude and open_next_records(1)[1] or job
  end
  return job
end

-- If the job's record is a variant's, lists it in the index of that job's variants, where lock_status() and the
-- command line find it without a scan. Call this after the record is saved, because its score is the record's
-- new deadline. Expired records leave the index, and the index expires with the last of the others.
local function index_variant(job)
  if not job.variants_key then return end
  -- Only operators need the index, so a key of the wrong type must not fail the job. pcall returns an error table.
  if type(redis.pcall('ZADD', job.variants_key, job.state.ends or 0, job.key)) == 'table' then return end
  redis.call('ZREMRANGEBYSCORE', job.variants_key, '-inf', now)
  local last = tonumber(redis.call('ZRANGE', job.variants_key, -1, -1, 'WITHSCORES')[2])
  if is_storable_number(last) then keep_until(job.variants_key, last) end
end

-- Whether revoke.lua or a cancel has noted the task id, or one of the stamps, of a run or of an entry in the call
-- order. If the set cannot be read, pcall returns an error table, which counts as true. A call then sends a message
-- instead of joining the run, which is always safe, and does not wait for the entry.
local function is_revoked(job, fields)
  if fields.id and redis.pcall('ZSCORE', job.revoked_key, fields.id) then return true end
  for _, stamp in ipairs(fields.stamps or {}) do
    if redis.pcall('ZSCORE', job.revoked_key, stamp) then return true end
  end
  return false
end

-- Takes the task id off a claim whose own message will not run, because it was revoked or withdrawn, or has timed
-- out. The run becomes 'unsure', so no call joins it, and a retry's claim becomes an ordinary one. The claim stays
-- for one more lease, in which a follower can start the run or be confirmed as its message.
local function clear_claim_id(job, run, lease)
  local claim = run.fields
  claim.id, claim.stamps, claim.ends = nil, nil, now + lease
  claim.kind = claim.kind == 'later' and 'later' or 'now'
  apply_event(job, run, 'clear_id')
end

-- Call this before a call or a follower relies on a run. If the run has not started and its message was revoked,
-- this takes the task id off its claim, so that nothing joins a message that a worker is going to discard.
local function clear_id_if_revoked(job, run)
  if IS_CLAIM[run.state] and is_revoked(job, run.fields) then clear_claim_id(job, run, message.ttl) end
end

-- Withdraws the claim of a message that is not going to start its run, for finish.lua, free.lua, cancel.lua and
-- give_up_turn. The run is dropped, unless it has followers (`shared`), for which it stays without a task id. Returns
-- false, and changes nothing, if the run has no claim, or if its claim names another message. It leaves the claim's
-- entry in the call order, which finish.lua and give_up_turn remove themselves.
local function withdraw_claim(job, run_name, message_name, lease)
  local claim = job.state.claims[run_name]
  if not claim or claim.call ~= message_name then return false end
  local run = run_of_claim(run_name, claim)
  if claim.shared then clear_claim_id(job, run, lease) else apply_event(job, run, 'drop') end
  return true
end
