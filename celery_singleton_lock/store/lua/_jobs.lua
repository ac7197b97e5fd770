-- A job's record is a lock with one seat. Its state also holds
--   run     the token in that seat
--   claims  {generation: claim}, for what is queued: one for 'now', one for 'later', and each 'retry'.
--           A claim has an id once one of its messages is known to be on the broker.
--   recent  the last good run, for min_interval
--   newest  under "latest", the highest rank that was published

local function open_job(key, line)
  local job = open(key, line)
  local state = job.state
  for gen, claim in pairs(state.claims or {}) do
    if claim.ends <= now or claim.epoch ~= born then -- one from before a failover may have run
      state.claims[gen] = nil
    elseif claim.kind == 'retry' and claim.doubt <= now then
      claim.kind = 'now' -- its backoff is over and it may be lost, so another message may run
    end
  end
  if state.recent and state.recent.ends <= now then state.recent = nil end
  if state.newest and state.newest.ends <= now then state.newest = nil end
  state.claims = state.claims or {}
  job.run = state.run and seat_of(job, state.run)
  if not job.run then state.run = nil end
  return job
end

local function leave_marker(key, marker)
  redis.call('SET', key, cjson.encode(marker))
  keep_until(key, marker.ends)
end

local function run_changed(job)
  job.changed[job.state.run] = true
end

-- Whether a run or a claim can be relied on. One from before a failover may have ended long ago.
local function certain(entry)
  return entry.id and entry.epoch == born and now < entry.doubt
end

local function raise_rank(job, rank)
  local newest = job.state.newest
  if newest and tonumber(rank) > tonumber(newest.rank) then newest.rank = rank end
end

-- Message `a` is on the broker: from now on, calls that join this claim are given its id.
local function vouch(job, gen, due)
  local claims = job.state.claims
  local claim = claims[gen]
  if a.rank then
    raise_rank(job, a.rank)
    for other, older in pairs(claims) do
      if claim and older.rank and tonumber(older.rank) < tonumber(a.rank) then
        claim.merged, claims[other] = (claim.merged or 0) + (older.merged or 0) + 1, nil
      end
    end
  end
  if not claim or claim.kind == 'retry' and claim.call ~= a.call then return end
  if claim.kind == 'later' and certain(claim) and claim.due < due then return end
  if claim.id and claim.doubt <= now then claim.patience = math.min(2 * (claim.patience or 1), 8) end
  claim.id, claim.call, claim.due = a.id, a.call, due
  claim.route, claim.stored, claim.expires = a.route, a.stored, a.expires and now + a.expires
  claim.doubt = math.min(math.max(now, due) + a.ttl * (claim.patience or 1), claim.expires or math.huge)
  claim.ends = math.max(claim.doubt, claim.horizon or 0) + a.memory
end

-- The message that the claim names will not run, but another of its messages may.
local function disown(claim)
  claim.id, claim.kind, claim.ends = nil, claim.kind == 'later' and 'later' or 'now', now + a.ttl
end

local function heed_revoke(claim, revoked)
  if claim.id and redis.call('ZSCORE', revoked, claim.id) then disown(claim) end
end

-- Message `a` will not run.
local function withdraw(job)
  local claim = job.state.claims[a.gen or a.call]
  if not claim or claim.call ~= a.call then return end
  if claim.shared then disown(claim) else job.state.claims[a.gen or a.call] = nil end
end
