-- The run's state machine. A run is one intended execution of a job, and the only thing that knows
-- calls, followers and results. Here it is {state, gen, facts}; `facts` is the table that is stored.

local TRANSITIONS = {
  -- nothing is stored
  none    = {call = 'unsure', retry = 'backoff', start = 'running'},
  -- a claim whose message is being published, or may be gone
  unsure  = {confirm = 'queued', retry = 'backoff', start = 'running', disown = 'unsure', drop = 'none'},
  -- a claim whose message is on the broker
  queued  = {confirm = 'queued', retry = 'backoff', start = 'running', disown = 'unsure', drop = 'none'},
  -- a claim for a retry
  backoff = {confirm = 'backoff', retry = 'backoff', start = 'running', disown = 'unsure', drop = 'none'},
  -- the job's permit
  running = {span = 'spanning', seal = 'closing', retry = 'backoff', finish = 'done', drop = 'none', die = 'lost'},
  -- that permit, once the body has replaced itself with a workflow
  spanning = {seal = 'closing', retry = 'backoff', finish = 'done', drop = 'none'},
  -- that permit, once the outcome is about to show
  closing = {seal = 'closing', retry = 'backoff', finish = 'done', drop = 'none', die = 'lost'},
  -- the state's `recent`, and a marker
  done    = {retry = 'backoff', start = 'running'},
  -- in the state's `lost`, until the broker brings its message back
  lost    = {retry = 'backoff', start = 'running', drop = 'none'},
}
local IS_CLAIM = {unsure = true, queued = true, backoff = true}
local IS_PERMIT = {running = true, spanning = true, closing = true}

-- Whether a claim or a permit can be relied on. One from before a failover may have ended long ago.
local function is_certain(facts)
  return facts.id and facts.epoch == born and now < facts.doubt
end

local function claimed_run(gen, claim)
  local state = claim.kind == 'retry' and 'backoff' or is_certain(claim) and 'queued' or 'unsure'
  return {state = state, gen = gen, facts = claim}
end

-- The run in the job's permit, if any. It has no `gen` under a policy that does not merge.
local function seated_run(job)
  local permit = job.state.run and permit_of(job, job.state.run)
  if not permit then return nil end
  return {state = permit.sealed and 'closing' or permit.workflow and 'spanning' or 'running', gen = permit.gen, facts = permit}
end

local function lost_run(job, name)
  local lost = job.state.lost and job.state.lost[name]
  return lost and {state = 'lost', gen = lost.gen, facts = lost}
end

-- A marker only saves work, so one that cannot be read counts as absent.
local function read_marker(key)
  local text = redis.pcall('GET', key)
  if type(text) ~= 'string' then return nil end
  local ok, marker = pcall(cjson.decode, text)
  return ok and type(marker) == 'table' and marker or nil
end

local function leave_marker(key, marker)
  redis.call('SET', key, cjson.encode(marker))
  keep_until(key, marker.ends)
end

-- The run of that name. A retry's claim comes before the permit of the attempt that made it.
local function find_run(job, gen)
  local claim, seated = job.state.claims[gen], seated_run(job)
  if claim then return claimed_run(gen, claim) end
  if seated and seated.gen == gen then return seated end
  local marker = job.marker and read_marker(job.marker)
  if marker and type(marker.id) == 'string' then return {state = 'done', gen = gen, facts = marker} end
  return lost_run(job, message.call) or {state = 'none', gen = gen, facts = {}}
end

-- Call this after changing a run's facts.
local function touch(job, run)
  if not IS_PERMIT[run.state] then return end
  job.changed[job.state.run] = true
  local started = job.state.started
  if started then started.merged = run.facts.merged or started.merged end
end

local function note_loss(job)
  local state = job.state
  state.lost = state.lost or {}
  state.lost[state.started.call], state.started = state.started, nil
end

local function forget_loss(job, name)
  local lost = job.state.lost
  if not lost then return end
  lost[name] = nil
  job.state.lost = next(lost) and lost
end

-- Applies an event to a run, and returns whether its state has a transition for that event.
-- If the run gets a new table of `facts`, what it knew of its followers is carried over.
local function move(job, run, event, facts)
  local state, from, to = job.state, run.state, TRANSITIONS[run.state][event]
  if not to then return false end
  if facts and from ~= 'done' then
    local old = run.facts
    facts.shared, facts.lent, facts.merged, facts.horizon = old.shared, old.lent, old.merged, old.horizon
  end

  if IS_CLAIM[from] then
    state.claims[run.gen] = nil
  elseif from == 'lost' then
    forget_loss(job, run.facts.call)
  elseif from == 'done' and to == 'running' then
    redis.call('DEL', job.marker)
  elseif to == 'spanning' then
    run.facts.workflow = true
  elseif IS_PERMIT[from] then -- The permit itself is the lock's to free. No call may join it meanwhile.
    run.facts.sealed = true
    touch(job, run)
    if to == 'lost' and state.started then note_loss(job) end
    -- After a seal or a retry, its message is not over yet.
    if to ~= 'closing' and to ~= 'backoff' then state.started = nil end
  end

  run.state, run.facts = to, facts or run.facts
  if IS_CLAIM[to] then state.claims[run.gen] = run.facts end
  if to == 'running' then state.run = holder.token end
  return true
end

-- For `interval` from its start, calls join the run in this permit although it has ended.
local function keep_recent(job, permit, interval)
  job.state.recent = {id = permit.id, gen = permit.gen, stored = permit.stored, trace = permit.trace, ends = permit.since + interval}
  return job.state.recent
end

-- Makes a record a job, and applies the transitions that time alone brings about.
local function as_job(job)
  local state = job.state
  job.is_job, state.claims = true, state.claims or {}
  for gen, claim in pairs(state.claims) do
    if claim.ends <= now or claim.epoch ~= born then -- One from before a failover may have run.
      move(job, claimed_run(gen, claim), 'drop')
    elseif claim.kind == 'retry' and claim.doubt <= now then
      claim.kind = 'now' -- Its backoff is over and it may be lost, so another message may run.
    end
  end
  local seated = seated_run(job)
  -- Its lease has lapsed. That is 'die', but there is no permit left to move.
  if state.started and not (seated and seated.facts.call == state.started.call) then note_loss(job) end
  if not seated then state.run = nil end
  for name, lost in pairs(state.lost or {}) do
    if lost.ends <= now then forget_loss(job, name) end
  end
  if state.recent and state.recent.ends <= now then state.recent = nil end
  if state.newest and state.newest.ends <= now then state.newest = nil end
  return job
end

-- Opens the job of a message. Its keys are the revoked ids, the index of the job's variants if it is
-- one, and the job's record and line. Under a policy that merges, the order of its calls follows (see
-- _call_order.lua), and for a variant that excludes the others, the record and line that they share.
local function open_job()
  local revoked = next_key()
  local variants = message.variant and next_key()
  local job = as_job(open_locks(1)[1])
  job.revoked, job.variants = revoked, variants
  if message.policy.merges then
    job.order = next_key()
    job.scope = message.variants_exclude and open_locks(1)[1] or job
  end
  return job
end

-- Call this after saving. The index lets an operator find a job's variants without a scan.
local function index_variant(job)
  if not job.variants then return end
  local ends = job.state.ends or 0
  if type(redis.pcall('ZADD', job.variants, ends, job.key)) == 'table' then return end
  redis.call('ZREMRANGEBYSCORE', job.variants, '-inf', now)
  local last = tonumber(redis.call('ZRANGE', job.variants, -1, -1, 'WITHSCORES')[2])
  if is_number(last) then keep_until(job.variants, last) end
end

-- An unreadable list counts as a revoke: the call then sends a message, which is always safe.
local function is_revoked(job, facts)
  if facts.id and redis.pcall('ZSCORE', job.revoked, facts.id) then return true end
  for _, stamp in ipairs(facts.stamps or {}) do
    if redis.pcall('ZSCORE', job.revoked, stamp) then return true end
  end
  return false
end

-- The message that the claim names will not run, but another of the run's messages may.
local function disown(job, run, ttl)
  local claim = run.facts
  claim.id, claim.stamps, claim.kind, claim.ends = nil, nil, claim.kind == 'later' and 'later' or 'now', now + ttl
  move(job, run, 'disown')
end

local function heed_revoke(job, run)
  if IS_CLAIM[run.state] and is_revoked(job, run.facts) then disown(job, run, message.ttl) end
end

-- The message of that name will not run.
local function withdraw(job, gen, name, ttl)
  local claim = job.state.claims[gen]
  if not claim or claim.call ~= name then return false end
  local run = claimed_run(gen, claim)
  if claim.shared then disown(job, run, ttl) else move(job, run, 'drop') end
  return true
end
