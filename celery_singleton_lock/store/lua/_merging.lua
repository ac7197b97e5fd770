-- Decides which run a call belongs to, under the policies that merge calls: a run that exists, or a new one.
-- claim.lua asks this for a caller, before it publishes. deliver.lua asks it for a message that has arrived
-- without a run (message.unclaimed), because it came from send_task, say, or its caller could not reach Redis.

-- A call joins a queued run only if that falls due no later than the call would. Two calls that ask for the same eta
-- reach Redis a little apart, so the run may be later by this many milliseconds. If it is later than that, the call
-- sends a follower.
local DUE_TIME_TOLERANCE = 50
-- A claim is trusted for one lease past its due time, and then a duplicate call sends a follower. Each time that
-- a message is confirmed for an overdue claim, that claim is trusted for twice as many leases, up to this many.
-- So a long backlog collects few followers, and calls still do not join a purged message for long.
local MOST_TRUSTED_LEASES = 8
-- A job that has run for longer than its lease is reported as possibly hung once this many calls are merged into
-- one of its runs: see hung_job_report.
local HUNG_AFTER_CALLS = 10

-- A new claim for this script's message, of the kind 'now', 'later' or 'retry'. It has no task id, so no call
-- joins it until confirm_claim adds one. If that never happens, it expires a lease after `due`. `doubt` is the
-- time until which a claim is trusted.
local function new_claim(kind, due)
  return {kind = kind, call = message.call, epoch = epoch_start, since = now, due = due,
    doubt = due + message.ttl, ends = due + message.ttl}
end

-- Adds a new run to the job, which is named after this script's message, and returns its claim. The run is 'unsure'
-- until confirm_claim, so a duplicate that comes before then sends a follower.
local function claim_new_run(job, due)
  local claim = new_claim(message.delay and 'later' or 'now', due)
  apply_event(job, {state = 'none', name = message.call, fields = {}}, 'call', claim)
  return claim
end

-- Notes that this script's message is on the broker, for confirm.lua, or has arrived, for deliver.lua. If its run
-- is still a claim, that claim takes the message's task id, and duplicate calls can join it from now on. A
-- message with a rank also replaces the lower ranks, whether or not its claim is still there.
local function confirm_claim(job, run_name, due)
  local claim = job.state.claims[run_name]
  -- A step that was cancelled or revoked before it was sent will not run, so it must replace no call. If its id is
  -- only being used again, is_replaced notes its rank when it arrives.
  if message.rank and not (message.is_step and is_revoked(job, message)) then note_published_rank(job, claim) end
  -- A confirmation can come so late that Celery has failed the message, which no call may join any more.
  if not claim or job.state.failed and job.state.failed.call == message.call then return end
  local run = run_of_claim(run_name, claim)
  if claim.call ~= message.call then
    -- The message is a follower. It becomes the claim's message if the present one is unsure, or could not serve
    -- this call. It does not take over from a retry. Nor does it take over from a queued message if it follows
    -- because it needs its own task id, or if the queued one has a countdown that ends sooner.
    if run.state == 'backoff' then return end
    local is_due_sooner = claim.kind == 'later' and claim.due < due
    if run.state == 'queued' and (message.needs_own_id or is_due_sooner) then return end
  end
  -- `doubt` is the time until which the claim is trusted, and `patience` is for how many leases past `due`.
  local was_overdue = claim.id and claim.doubt <= now
  if was_overdue then claim.patience = math.min(2 * (claim.patience or 1), MOST_TRUSTED_LEASES) end
  claim.id, claim.call, claim.due, claim.stamps = message.id, message.call, due, message.stamps
  claim.trace, claim.route, claim.stored = message.trace, message.route, message.stores_result
  claim.expires = message.expires and now + message.expires
  claim.doubt = math.min(math.max(now, due) + message.ttl * (claim.patience or 1), claim.expires or math.huge)
  -- The claim stays until the run's last follower is due (`horizon`), and a late delivery of it could have come.
  claim.ends = math.max(claim.doubt, claim.horizon or 0) + message.marker_ttl
  apply_event(job, run, 'confirm')
end

-- Completes the verdict 'send' with `sent_at`, the time of the call in microseconds. The message carries that, and a
-- cancel ends only the calls that were made before it. It is usually the clock's time. But a cancel takes its time
-- from next_number, which can be ahead of the clock, so a call that may come just after one takes its time from there
-- too: if its job was cancelled, if it is a variant, whose cancel is stored in another record, or if its caller may
-- have chosen a task id that was cancelled.
local function send_verdict(job, verdict)
  local may_follow_a_cancel = job.state.cancelled or message.variant or message.needs_own_id
  verdict.kind, verdict.sent_at = 'send', may_follow_a_cancel and next_number() or digits(now_micros)
  return verdict
end

-- A retry is never merged: it continues its own run, which goes into 'backoff' with a claim for this message.
-- Usually that is the active run, whose body is calling retry(). Under "latest" the retry keeps its old rank, and
-- the rank state (`newest`) is kept until it is due, so that a newer call still replaces it. Returns 'send'.
local function assign_retry(job, due)
  local claim, active = new_claim('retry', due), active_run(job)
  claim.rank = message.rank
  local run = active and active.name == message.run_name and active or find_run(job, message.run_name)
  -- A job can be cancelled just as its body retries. That retry will be dropped, so it must not show as queued. It is
  -- still published, but gets no claim.
  if not run.fields.cancelled then apply_event(job, run, 'retry', claim) end
  if job.state.newest then keep_rank_state(job, due) end
  return send_verdict(job, {run_name = message.run_name, rank = message.rank, due = due})
end

-- Under "latest" and "restart", gives the call a new run with a rank. Returns the verdict 'send', in which
-- `sooner` says by how many milliseconds max_wait has shortened the call's countdown.
local function assign_ranked_run(job, due)
  -- Nothing tells when a message was sent that arrives with neither a run nor a rank. A new rank would let it
  -- replace calls that may be newer. So it gets no rank and no claim, and simply runs, if the job has a claim
  -- that a caller made. If it was redelivered, it may also be older than others like it, whose claims have `arrived`.
  local is_age_unknown = message.unclaimed and not message.rank
  for _, claim in pairs(is_age_unknown and job.state.claims or {}) do
    if not claim.arrived or message.is_redelivered then return {kind = 'send', run_name = message.call, due = due} end
  end
  local capped_due = apply_max_wait(job, due)
  local claim = claim_new_run(job, capped_due)
  claim.rank, claim.arrived = draw_rank(), is_age_unknown or nil
  return send_verdict(job, {run_name = message.call, rank = claim.rank, due = capped_due, sooner = due - capped_due})
end

-- Whether these are the fields of the run whose body made this call. The call is never merged into that run: a task
-- that calls itself means to run once more. merging/publish.py also names a run as the parent to keep a call out of
-- it, if that run's spanned workflow has stored its result already.
local function is_calling_run(fields)
  return message.parent ~= nil and fields.id == message.parent
end

-- The job's last run, in the state 'done', if a call that falls due at `due` is within its min_interval and may
-- join it. That is so only under "join" and "raise", and not for a call that chose its own policy or that this
-- same run made. Otherwise it returns nil.
local function recent_run(job, due)
  local recent = job.state.recent
  local may_join = message.policy.joins_running and not message.overrides_policy
  if recent and may_join and due < recent.ends and not is_calling_run(recent) then
    return {state = 'done', name = recent.gen, fields = recent}
  end
end

-- The run that this call duplicates, or nil. It is the first of these that exists:
--   the active run, if the policy joins running jobs, the call has no countdown, and the run is not closing
--   the last run, within its min_interval
--   the claim that is due first. A call with a countdown duplicates only claims that have one, and the reverse
-- A run is passed over if it made this call, and the active run also if it was revoked or cancelled, or has no name.
local function find_duplicated_run(job, due)
  local active = message.policy.joins_running and not message.delay and active_run(job)
  local is_joinable = active and active.state ~= 'closing' and active.name and not active.fields.cancelled
  if is_joinable and not is_calling_run(active.fields) and not is_revoked(job, active.fields) then return active end
  local found = recent_run(job, due)
  if found then return found end
  -- A call that chose its own policy is exempt from min_interval. If the job has rate state (`pace`), a queued run
  -- may be waiting out that interval, so the call gets a run of its own. Under "raise" it is a duplicate anyway.
  if message.overrides_policy and job.state.pace and not message.policy.refuses then return nil end
  for run_name, claim in pairs(job.state.claims) do
    local has_same_timing = (claim.kind == 'later') == (message.delay ~= nil)
    local can_be_replaced = claim.rank -- A newer call under "latest" would drop that run, and this call with it.
    local is_due_first = not found or claim.due < found.fields.due
    if has_same_timing and is_due_first and not can_be_replaced and not is_calling_run(claim) then
      found = run_of_claim(run_name, claim)
    end
  end
  if found then clear_id_if_revoked(job, found) end
  return found
end

-- Whether the run is sure to do all that this call asks, so that the call can join it and send no message. If it
-- is not, the call sends a follower, which costs a message but cannot lose the call. A call that needs its own task
-- id always sends one, and assign_run does not ask this for it.
local function is_sure_to_serve(run, due)
  local fields, needs_value = run.fields, message.requires == 'value'
  if needs_value and not fields.stored then return false end -- The run stores no result for the caller to read.
  if run.state == 'done' then return true end
  -- A spanned workflow can be lost with one of its ordinary steps, and then nobody stores its result. A joined
  -- caller would wait for ever, whereas a follower runs the job itself once max_hold has freed it.
  if run.state == 'spanning' and needs_value and not message.policy.refuses then return false end
  -- A queued message may be in a slower queue than this call asks for, or fall due later.
  if run.state == 'queued' and (fields.route ~= message.route or fields.due > due + DUE_TIME_TOLERANCE) then
    return false
  end
  -- The run's message must not expire before this call's would. Under "raise" that does not matter, because a
  -- duplicate gets an error, and is promised no run.
  local expires_sooner = fields.expires and fields.expires < now + (message.expires or math.huge)
  if expires_sooner and not message.policy.refuses then return false end
  return is_trusted(fields)
end

-- Called for each duplicate call, whether it joins or follows. If the job's active run looks hung, this returns
-- that run's task id, the count of merged calls, and the run's age in milliseconds, for Store to log. It looks
-- hung if it is alive, has run for over a lease, and enough calls are merged into `duplicated`. That is the run
-- which this call duplicates: the active run, or one that is queued behind it. `warned` keeps the count that was
-- reported, so that the next report comes when it has doubled.
local function hung_job_report(job, duplicated)
  local active, fields = active_run(job), duplicated.fields
  -- A holder that has missed a heartbeat (`doubt` has passed) is more likely dead, and a workflow has no heartbeat.
  local is_alive = active and active.state ~= 'spanning' and now < active.fields.doubt
  if not is_alive then return nil end
  local age = now - active.fields.since
  if age > message.ttl and fields.merged >= math.max(HUNG_AFTER_CALLS, 2 * (fields.warned or 0)) then
    fields.warned = fields.merged
    return {active.fields.id or '', fields.merged, age}
  end
end

-- Assigns this script's call to a run, and returns the verdict. 'joined' means that an existing run is sure to
-- serve the call, which needs no message. 'send' means that it needs its own: as the first message of a new run,
-- as a retry, or as a follower of the run that it duplicates. Under "raise" the caller turns 'joined' into
-- DuplicateTask, unless the call is from beat.
local function assign_run(job)
  local due = now + (message.delay or 0)
  -- An earlier delivery of this message may have been given a run already. The broker's copy of the message does
  -- not say so, but the claim has the message's name (`call`).
  for run_name, claim in pairs(message.unclaimed and job.state.claims or {}) do
    if claim.call == message.call then return {kind = 'send', run_name = run_name, rank = claim.rank, due = due} end
  end
  if message.is_retry then return assign_retry(job, due) end
  if message.policy.replaces then return assign_ranked_run(job, due) end

  local duplicated = find_duplicated_run(job, due)
  if not duplicated then
    claim_new_run(job, due)
    return send_verdict(job, {run_name = message.call, due = due})
  end
  local fields, verdict = duplicated.fields, {run_name = duplicated.name, due = due}
  -- The run may be this call's own, which it must not join. Either the caller has repeated its request after a
  -- lost reply, or the message has lost its header on the way, and only its task id still matches.
  local is_own_run = fields.call == message.call or message.unclaimed and fields.id == message.id
  if is_own_run then return send_verdict(job, verdict) end

  fields.merged = (fields.merged or 0) + 1
  if not message.needs_own_id and is_sure_to_serve(duplicated, due) then
    -- `lent` notes that a joined call may read the run's result, so that its first caller's forget() leaves it. It is
    -- set only if this call needs the value.
    fields.lent = fields.lent or message.requires == 'value' or nil
    verdict = {kind = 'joined', id = fields.id, run_name = duplicated.name, finished = fields.finished,
      trace = fields.trace}
  else
    -- The call follows. `shared` (has followers) makes the run leave a marker, and `horizon` is when its last message
    -- falls due.
    fields.shared, fields.horizon = true, math.max(fields.horizon or 0, fields.due or 0, due)
    verdict = send_verdict(job, verdict)
  end
  verdict.hung = hung_job_report(job, duplicated)
  if duplicated.state == 'spanning' then verdict.workflow = fields.id end
  mark_run_changed(job, duplicated)
  return verdict
end
