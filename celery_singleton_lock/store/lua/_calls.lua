-- Where a call belongs: with a run that exists, or with a new one. A caller asks this before it
-- publishes, and a worker asks for a message that came without having asked.

-- Two calls that ask for the same time reach Redis a little apart.
local SAME_TIME = 50
-- Each time that a message proves to be only slow, the next is trusted twice as long, up to this many leases.
local MOST_PATIENCE = 8
-- A run that has outlasted its lease may be hung once this many calls were merged into it.
local HUNG_AFTER = 10

local function new_claim(kind, due)
  return {kind = kind, call = message.call, epoch = born, since = now, due = due,
    doubt = due + message.ttl, ends = due + message.ttl}
end

local function new_run(job, due)
  local claim = new_claim(message.delay and 'later' or 'now', due)
  move(job, {state = 'none', gen = message.call, facts = {}}, 'call', claim)
  return claim
end

-- The message is on the broker: from now on, calls that join its run are given its id.
local function confirm(job, gen, due)
  local claim = job.state.claims[gen]
  if message.rank then outrank(job, claim) end
  if not claim then return end
  local run = claimed_run(gen, claim)
  if claim.call ~= message.call then -- A follower stands in only where the run's own message may not serve.
    if run.state == 'backoff' then return end
    if run.state == 'queued' and (message.pinned or claim.kind == 'later' and claim.due < due) then return end
  end
  if claim.id and claim.doubt <= now then claim.patience = math.min(2 * (claim.patience or 1), MOST_PATIENCE) end
  claim.id, claim.call, claim.due, claim.stamps = message.id, message.call, due, message.stamps
  claim.trace = message.trace
  claim.route, claim.stored, claim.expires = message.route, message.stores, message.expires and now + message.expires
  claim.doubt = math.min(math.max(now, due) + message.ttl * (claim.patience or 1), claim.expires or math.huge)
  claim.ends = math.max(claim.doubt, claim.horizon or 0) + message.memory
  move(job, run, 'confirm')
end

local function place_retry(job, due)
  local claim, seated = new_claim('retry', due), seated_run(job)
  claim.rank = message.rank
  local run = seated and seated.gen == message.gen and seated or find_run(job, message.gen)
  move(job, run, 'retry', claim)
  if job.state.newest then newest_of(job, due) end
  return {kind = 'send', gen = message.gen, rank = message.rank, due = due}
end

local function place_latest(job, due)
  local ageless = message.unclaimed and not message.rank
  for _, claim in pairs(ageless and job.state.claims or {}) do
    -- When this message was sent is unknown, so it cannot outrank a call that is on its way. If it has
    -- come back, it may also be older than one that has arrived.
    if not claim.arrived or message.is_redelivered then return {kind = 'send', gen = message.call, due = due} end
  end
  local capped = heed_max_wait(job, due)
  local claim = new_run(job, capped)
  claim.rank, claim.arrived = draw_rank(), ageless or nil
  return {kind = 'send', gen = message.call, rank = claim.rank, due = capped, sooner = due - capped}
end

-- A call is never merged into the run that made it.
local function is_parent(facts)
  return message.parent ~= nil and facts.id == message.parent
end

-- The last good run, if a call that falls due at that time is within its min_interval.
local function recent_run(job, due)
  local recent = job.state.recent
  if recent and due < recent.ends and message.policy.joins_running and not message.overrides and not is_parent(recent) then
    return {state = 'done', gen = recent.gen, facts = recent}
  end
end

-- The run that the call duplicates, if any.
local function find_original(job, due)
  local seated = message.policy.joins_running and not message.delay and seated_run(job)
  if seated and seated.state ~= 'closing' and seated.gen and not is_parent(seated.facts)
    and not is_revoked(job, seated.facts) then
    return seated
  end
  local found = recent_run(job, due)
  if found then return found end
  -- What is queued may be waiting out the min_interval that this call overrides.
  if message.overrides and job.state.pace and not message.policy.refuses then return nil end
  for gen, claim in pairs(job.state.claims) do
    if (claim.kind == 'later') == (message.delay ~= nil) and not is_parent(claim)
      and not claim.rank -- A newer call could replace that run.
      and not (found and found.facts.due <= claim.due) then
      found = claimed_run(gen, claim)
    end
  end
  if found then heed_revoke(job, found) end
  return found
end

-- Whether the run is sure to do what the call asks.
local function serves(run, due)
  local facts = run.facts
  if message.wants == 'value' and not facts.stored then return false end
  if run.state == 'done' then return true end
  -- A workflow can be lost with an ordinary step, and nothing would notice. A follower then runs itself.
  if run.state == 'spanning' and message.wants == 'value' and not message.policy.refuses then return false end
  if run.state == 'queued' and (facts.route ~= message.route or facts.due > due + SAME_TIME) then return false end
  -- A call that is refused is promised no run, so the claim need only be alive.
  if facts.expires and not message.policy.refuses and facts.expires < now + (message.expires or math.huge) then
    return false
  end
  return is_certain(facts)
end

-- The id, merged calls and age of a run that looks hung. It is reported each time that the calls double.
local function report_if_hung(job, original)
  local seated, facts = seated_run(job), original.facts
  -- A holder that has missed a heartbeat is more likely dead, and a workflow has none.
  local is_alive = seated and seated.state ~= 'spanning' and now < seated.facts.doubt
  if is_alive and now - seated.facts.since > message.ttl and facts.merged >= math.max(HUNG_AFTER, 2 * (facts.warned or 0)) then
    facts.warned = facts.merged
    return {seated.facts.id or '', facts.merged, now - seated.facts.since}
  end
end

-- Returns the verdict. A call has 'joined' only if that is sure to serve it. Otherwise it must 'send'
-- a message of its own: the first of a new run, or a follower of the run that it duplicates.
local function place(job)
  local due = now + (message.delay or 0)
  for gen, claim in pairs(message.unclaimed and job.state.claims or {}) do
    -- An earlier delivery of this message was given a run, which its header cannot say.
    if claim.call == message.call then return {kind = 'send', gen = gen, rank = claim.rank, due = due} end
  end
  if message.is_retry then return place_retry(job, due) end
  if message.policy.replaces then return place_latest(job, due) end

  local original = find_original(job, due)
  if not original then
    new_run(job, due)
    return {kind = 'send', gen = message.call, due = due}
  end
  local facts, verdict = original.facts, {kind = 'send', gen = original.gen, due = due}
  -- Its own run: the request was repeated, or the message has lost its header on the way.
  if facts.call == message.call or message.unclaimed and facts.id == message.id then return verdict end

  facts.merged = (facts.merged or 0) + 1
  if not message.pinned and serves(original, due) then
    facts.lent = facts.lent or message.wants == 'value' or nil
    verdict = {kind = 'joined', id = facts.id, gen = original.gen, finished = facts.finished, trace = facts.trace}
  else
    facts.shared, facts.horizon = true, math.max(facts.horizon or 0, facts.due or 0, due)
  end
  verdict.hung = report_if_hung(job, original)
  if original.state == 'spanning' then verdict.workflow = facts.id end
  touch(job, original)
  return verdict
end
