-- Where a call belongs: with a run, with a claim, or in a claim of its own.

local function new_claim(job, gen, kind, due)
  local claim = {kind = kind, call = a.call, epoch = born, since = now, due = due,
    doubt = due + a.ttl, ends = due + a.ttl}
  job.state.claims[gen] = claim
  return claim
end

-- The generation goes back to the queue, with what its run knew of its followers.
local function place_retry(job, due)
  local claim, run = new_claim(job, a.gen, 'retry', due), job.run
  claim.rank = a.rank
  if run and run.gen == a.gen then
    claim.shared, claim.lent, claim.merged, claim.horizon = run.shared, run.lent, run.merged, run.horizon
    run.sealed = true
    run_changed(job)
  end
  if job.state.newest then job.state.newest.ends = math.max(job.state.newest.ends, due + a.memory) end
  return {kind = 'own', gen = a.gen, rank = a.rank, due = due}
end

-- Each call gets a rank, and replaces lower ones only once it is published.
local function place_latest(job, due)
  local state = job.state
  if a.arrived then -- when it was sent is unknown, so it cannot outrank a call that is on its way
    for _, claim in pairs(state.claims) do
      if not claim.arrived then return {kind = 'own', gen = a.call, due = due} end
    end
  end
  local newest = state.newest or {rank = '0', ends = 0}
  newest.contested, newest.ends = state.newest and true, math.max(newest.ends, due + a.memory)
  state.newest = newest
  local claim = new_claim(job, a.call, a.delay and 'later' or 'now', due)
  claim.rank, claim.arrived = stamp(), a.arrived
  return {kind = 'own', gen = a.call, rank = claim.rank, due = due}
end

local function claim_serves(claim, due, revoked)
  heed_revoke(claim, revoked)
  if claim.kind ~= 'retry' and (claim.route ~= a.route or claim.due > due + 50) then return false end
  -- "raise" promises the caller no run, so the claim need only be alive.
  if claim.expires and a.policy ~= 'raise' and claim.expires < now + (a.expires or math.huge) then
    return false
  end
  return certain(claim)
end

-- What the call duplicates, its generation, and whether that is sure to serve the call.
local function find_original(job, due, revoked)
  local run, recent = job.run, job.state.recent
  local function foreign(entry) return not a.parent or entry.id ~= a.parent end
  if not a.delay and a.policy ~= 'rerun' then
    if run and run.gen and not run.sealed and foreign(run) and not redis.call('ZSCORE', revoked, run.id) then
      run_changed(job)
      return run, run.gen, certain(run)
    end
    if recent and foreign(recent) then return recent, recent.gen, true end
  end
  local found, found_gen
  for gen, claim in pairs(job.state.claims) do
    if (claim.kind == 'later') == (a.delay ~= nil) and foreign(claim) and (not found or claim.due < found.due) then
      found, found_gen = claim, gen
    end
  end
  return found, found_gen, found and claim_serves(found, due, revoked)
end

-- A call joins without a message only when that is sure to serve it. Otherwise it gets the
-- generation, and sends a message of its own.
local function place(job, revoked)
  local due = now + (a.delay or 0)
  if a.retry then return place_retry(job, due) end
  if a.policy == 'latest' then return place_latest(job, due) end

  local original, gen, sure = find_original(job, due, revoked)
  if not original then
    new_claim(job, a.call, a.delay and 'later' or 'now', due)
    return {kind = 'own', gen = a.call, due = due}
  end
  -- Its own claim: the request is repeated, or the message has lost its envelope on the way.
  if original.call == a.call or a.arrived and original.id == a.id then return {kind = 'own', gen = gen, due = due} end

  original.merged = (original.merged or 0) + 1
  local verdict = {kind = 'own', gen = gen, due = due}
  if sure and not a.pinned and (original.stored or not a.wants_result) then
    original.lent = original.lent or a.wants_result
    verdict = {kind = 'joined', id = original.id, finished = original.finished}
  else
    original.shared = true
    original.horizon = math.max(original.horizon or 0, original.due or 0, due)
  end

  local run = job.run
  if run and now - run.since > a.ttl and original.merged >= math.max(10, 2 * (original.warned or 0)) then
    original.warned = original.merged
    verdict.stuck = {run.id or '', original.merged, now - run.since}
  end
  return verdict
end
